# ruff: noqa  # TRANSITION
from samerun._workers import object_graph as g, user_code as u  # TRANSITION

Reach = g.ObjectGraph  # TRANSITION
MEMOISED = g.MEMOISED  # TRANSITION
MOST_ITEMS = g.MOST_ITEMS  # TRANSITION
attributes = g.attributes  # TRANSITION
remembered = g.cached_values  # TRANSITION
is_the_users_class = u.is_user_class  # TRANSITION
is_the_users_function = u.is_user_function  # TRANSITION
