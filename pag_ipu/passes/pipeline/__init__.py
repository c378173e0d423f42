"""A loop whose steps overlap: each IPU works on a different one, and all copies between IPUs wait for a cycle's end."""
