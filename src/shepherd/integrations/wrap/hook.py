"""Inside the sandbox: the hook of an agent under --direct. It holds the agent until the driver has made the step.

It runs as a script, with no packages. Its arguments are the driver's address and the run's token.
"""

import socket
import sys

if __name__ == "__main__":
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as link:
        link.sendall(sys.argv[3].encode() + b"\n" + sys.stdin.buffer.read())
        link.shutdown(socket.SHUT_WR)
        sys.stdout.buffer.write(link.makefile("rb").read())
