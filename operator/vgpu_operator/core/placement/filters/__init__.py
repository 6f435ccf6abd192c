"""One module for each rule. Each has `check`, a `Filter`, and may have `prefer`, a score."""
