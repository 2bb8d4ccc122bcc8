"""Support requests through a real model, with and without sagas. See docs/model.md."""
