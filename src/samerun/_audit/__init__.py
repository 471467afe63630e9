"""The audit of anyone's loader: run it in real processes, and compare what came out.

`recording` launches the loader three times: twice as asked, and once on one rank with no workers as
the reference. Each launch leaves a `trace` of digests. `analysis` compares the traces, and `report`
and `page` show its findings.
"""
