"""Contracts and outcomes. Import their public names from `saga`.

Of the modules here, only the ready-made effects are public: `aws`, `email`, `files`, `http` and `stripe`.
"""
