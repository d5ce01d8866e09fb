import os

SYNAPSE_URL = os.environ.get("NATS_URL", "nats://127.0.0.1:4222")
NAMESPACE = "diligence"
