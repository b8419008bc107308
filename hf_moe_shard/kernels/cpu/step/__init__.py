"""The compiled decoding step."""
