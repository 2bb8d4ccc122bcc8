"""`saga demo`: one trip, booked against stand-in services, bare and inside a saga."""
