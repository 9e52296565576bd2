"""The loadable model: its folder, its scores and their decoding."""
