"""The parts of `saga.effects.http`."""
