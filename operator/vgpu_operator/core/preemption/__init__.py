"""Finds the victims that let a request fit."""
