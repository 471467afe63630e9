from samerun.torch._state.layout import choose_layout as choose_layout  # TRANSITION
