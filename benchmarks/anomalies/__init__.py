"""The eight anomalies and the five false successes, measured beside peers. See docs/anomalies.md."""
