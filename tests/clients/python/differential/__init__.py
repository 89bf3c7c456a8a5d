"""Plays the same random commands to corecast and to nats-server, and compares what comes back."""
