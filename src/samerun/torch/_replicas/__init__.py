"""`Replicas`: copies of a model that train apart for a round, and whose changes are then averaged.

Replicas are logical, and ranks only host them. A replica's *turn* is its local training in one
round (`turns`). A thread adds the turns' changes in the order of the names (`exchange`), so the sum
does not depend on who computed them. A round is one step of the loop that `Run` uses.
"""
