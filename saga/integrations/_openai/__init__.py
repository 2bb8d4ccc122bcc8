"""The parts of the adapter for the OpenAI Agents SDK. They rely on its internals."""
