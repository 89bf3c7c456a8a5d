"""Plays the same random AMQP methods to corecast and to RabbitMQ, and compares what comes back."""
