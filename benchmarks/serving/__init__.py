"""The server: its speed beside llama-server, its endurance, and lm-evaluation-harness."""
