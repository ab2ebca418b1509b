"""Holds only `engine.rule`, an import path of release 0.1.0."""
