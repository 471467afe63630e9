"""How the ranks of a run find each other and talk.

- `traffic`: noticing that steps wait for the network.
- `topology`: the ranks' coordinates in the device mesh, and a communicator for each purpose.
- `communicator`: small messages and failures, sent from every rank to every rank.
- `transfer`: large messages between pairs of ranks, on the CPU. `stopwatch`: timing waits.
- `init`: joining the default process group under any launcher, and picking this rank's GPU.
- `handshake`: checking that the ranks can form a group, before they try.
- `address`: the host and port of the `TCPStore`.
"""
