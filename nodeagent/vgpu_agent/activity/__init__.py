"""What pods do with their slices over time, and the reports of it."""
