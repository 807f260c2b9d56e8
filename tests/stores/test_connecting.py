from tests.support.projects import script

PROGRAM = """
import os, threading, time
from cb_core.stores import connecting, open_store
from cb_core.stores.database import drivers

connecting.MOST_SECONDS = 60
as_in_openssl, is_held = threading.Lock(), threading.Event()

def connect(*arguments):
    with as_in_openssl:
        is_held.set()
        time.sleep(0.2)
    raise SystemExit

drivers.connect = connect
threading.Thread(target=open_store("mysql://db/shop").parking().now).start()
is_held.wait()
if not (child := os.fork()):
    with connecting.connecting():
        os._exit(as_in_openssl.locked())
print(os.waitpid(child, 0)[1])
"""


def test_a_child_inherits_no_lock_from_a_connection_that_was_being_opened():
    assert script(PROGRAM).stdout == "0\n"
