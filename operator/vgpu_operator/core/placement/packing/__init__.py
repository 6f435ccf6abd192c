"""Which of the places that fit wastes the least."""
