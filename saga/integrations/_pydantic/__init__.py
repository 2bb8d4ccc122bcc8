"""The parts of the Pydantic AI adapter, one for each job."""
