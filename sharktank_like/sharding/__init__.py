"""From one model to one per device. Each of them is an ordinary model, only narrower or shorter."""
