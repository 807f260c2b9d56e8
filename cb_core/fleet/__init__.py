"""How workers share state through the store: operators' settings, reports and the fleet's circuit.

Three things put changes in order, each in its own scope:

- A *generation* is a counter in one worker's circuit, which grows at each opening and closing. A
  call's admission carries it, so that a late outcome is ignored. It is never stored.
- A *timestamp* is the store's time at a record's last write, made to grow even if that clock steps
  back. It is inside the record's JSON, so after a store loses data the newest copy wins. The
  fleet's circuit also keeps the timestamp of its `last_closing`, and older evidence is void.
- A *revision* is the position of the whole store: a counter of writes, and random marks that change
  when data is lost. A reader asks for the changes since its revision. A record's `version` is the
  counter at its last write, for compare-and-set.
"""
