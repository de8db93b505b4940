"""The sandbox's ipykernel: the agent's relay to it, and what Fabric adds inside it."""
