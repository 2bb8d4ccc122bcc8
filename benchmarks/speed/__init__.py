"""What a saga costs, against DBOS, LangGraph and bare appends on the same database."""
