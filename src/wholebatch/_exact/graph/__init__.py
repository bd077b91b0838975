"""What a step is made of, as immutable data. Nothing here holds a tensor, or belongs to any one step."""
