"""Sweeps whose trials, values and winner depend only on their options.

driver    asks the tuner, logs its decisions, and tells it the results in virtual time
export    the trials as a table, or as an Optuna study
runner    runs the open segments on real devices, and retries what a machine has lost
attempt   one start of a trial: its job, its progress and its output
widths    how many devices each segment gets, which changes only the speed
results   what a trial's journal and its exit say: a result, a fault, or a script that cannot work
log       the decision log, which is a stored format
tuners/   the searches: pure functions from the state to the next segment
state     the trials so far, and the virtual clock
options   all that decides the result
space     the parameters and their ranges
"""
