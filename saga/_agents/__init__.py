"""What a model needs: calls by name, the turns of a chat, and the answer gate."""
