from samerun._launch.ray.engine import connected as connected  # TRANSITION
