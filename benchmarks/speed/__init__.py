"""What a saga costs, against DBOS and LangGraph on the same database."""
