"""Scores episodes with the manifest's judgers, and combines the scores into rewards."""
