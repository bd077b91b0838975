"""Any training step, one micro-batch at a time. docs/architecture.md follows a step through these modules."""
