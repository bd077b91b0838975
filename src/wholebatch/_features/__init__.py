"""What users call: operations on whole models."""
