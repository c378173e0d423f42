"""The search for the quickest way to run a model. It chooses the passes' settings, and rewrites nothing itself."""
