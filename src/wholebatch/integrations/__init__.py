"""Callbacks for trainers. Each module imports its own framework, and `import wholebatch` imports none."""
