"""Plain NATS: the connection, Object Store and JetStream."""
