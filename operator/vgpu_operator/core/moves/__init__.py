"""Moves: evicting movable pods, with room held elsewhere for their successors."""
