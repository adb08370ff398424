"""Runs as people read them: summaries, rankings and the HTML report."""
