"""The launch runtime: it records a call once, compiles its launches, and replays them on later calls."""
