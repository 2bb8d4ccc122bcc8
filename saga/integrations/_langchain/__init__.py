"""The parts of `saga.integrations.langchain`."""
