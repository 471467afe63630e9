# ruff: noqa  # TRANSITION
from samerun._workers import user_code  # TRANSITION

is_the_users = user_code.is_user_module  # TRANSITION
is_the_users_file = user_code.is_user_file  # TRANSITION
