"""What a step would cost, found without running it: for `wholebatch plan`."""
