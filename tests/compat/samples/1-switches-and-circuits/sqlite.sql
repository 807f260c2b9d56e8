BEGIN TRANSACTION;
CREATE TABLE breakerboard_head (
        id INTEGER PRIMARY KEY CHECK (id = 1), epoch TEXT NOT NULL, counter INTEGER NOT NULL,
        format INTEGER NOT NULL);
INSERT INTO "breakerboard_head" VALUES(1,'bcd050a5020a1bd7729fbd9164425519',1748779201285,1);
CREATE TABLE breakerboard_journal (
        position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, name TEXT NOT NULL,
        at REAL NOT NULL, audit INTEGER NOT NULL, data TEXT NOT NULL);
INSERT INTO "breakerboard_journal" VALUES(1,'2c7b09062b88464fbff5c7a62a12d9c1','payments',1.74877920061273407935e+09,1,'{"worker": "web-1:15900-d88608", "action": "force_open", "actor": "ann", "reason": "Zo\u00eb''s \"drill\" \\ 100% \ud83d\udd25", "details": {}}');
INSERT INTO "breakerboard_journal" VALUES(2,'2fa72a86352d44529590d9a4b8e97a7b','mail',1.7487792006160018444e+09,1,'{"worker": "web-1:15900-d88608", "action": "force_close", "actor": "bob", "reason": "flaky checks", "details": {"duration": 7200.0}}');
INSERT INTO "breakerboard_journal" VALUES(3,'8a8108bcd9af432cbbdcf36f7bfd95d3','maps',1.74877920061920952799e+09,1,'{"worker": "web-1:15900-d88608", "action": "shadow", "actor": "bob", "reason": "", "details": {}}');
INSERT INTO "breakerboard_journal" VALUES(4,'6a6ad263fac047d3bfb2c98f62cd7e5c','stock',1.74877920062491416927e+09,1,'{"worker": "web-1:15900-d88608", "action": "tune", "actor": "ann", "reason": "", "details": {"reset_timeout": 45.0, "failure_rate": null}}');
INSERT INTO "breakerboard_journal" VALUES(5,'5a7465a9f9124760bcf755e433ea7f92','ledger',1.74877920126444625853e+09,0,'{"action": "open", "reason": "3 failures in a row", "worker": "web-1:15900-d88608", "details": {"old": "closed", "last_error": "ConnectionError: no route", "shadow": false, "fleet": true}}');
INSERT INTO "breakerboard_journal" VALUES(6,'a3a5cdb01d054c6dac629957dd09ba49','legacy',1.74877920127235078812e+09,1,'{"worker": "web-1:15900-d88608", "action": "add", "actor": "ann", "reason": "ahead of the deploy", "details": {"window": 300.0}}');
INSERT INTO "breakerboard_journal" VALUES(7,'c7a4665e00fe41e4b9ae6da6427be526','legacy',1.74877920127614712711e+09,1,'{"worker": "web-1:15900-d88608", "action": "reset", "actor": "bob", "reason": "", "details": {}}');
INSERT INTO "breakerboard_journal" VALUES(8,'5567f4121d2344d284389d6eca2a4685','legacy',1.74877920127949500086e+09,1,'{"worker": "web-1:15900-d88608", "action": "remove", "actor": "cy", "reason": "retired", "details": {}}');
CREATE TABLE breakerboard_record (
        kind TEXT NOT NULL, name TEXT NOT NULL, data TEXT, version INTEGER NOT NULL, expires REAL,
        PRIMARY KEY (kind, name));
INSERT INTO "breakerboard_record" VALUES('breaker','search','{"policy": {"window": 3600.0, "failure_rate": 0.25, "failure_statuses": "429, 500-599"}}',1748779200599,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','café/menü','{"policy": {"failure_threshold": null, "shared": false}}',1748779200610,NULL);
INSERT INTO "breakerboard_record" VALUES('settings','payments','{"mode": "forced_open", "since": 1748779200.612734, "until": null, "actor": "ann", "reason": "Zo\u00eb''s \"drill\" \\ 100% \ud83d\udd25", "edition": 1748779200.612734}',1748779200613,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','payments','{}',1748779200613,NULL);
INSERT INTO "breakerboard_record" VALUES('settings','mail','{"mode": "forced_closed", "since": 1748779200.6160018, "until": 1748786400.6160018, "actor": "bob", "reason": "flaky checks", "edition": 1748779200.6160018}',1748779200616,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','mail','{}',1748779200616,NULL);
INSERT INTO "breakerboard_record" VALUES('settings','maps','{"mode": "shadow", "since": 1748779200.6192095, "until": null, "actor": "bob", "reason": "", "edition": 1748779200.6192095}',1748779200619,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','maps','{}',1748779200619,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','stock','{"policy": {"minimum_calls": 5, "reset_timeout": 10.0}}',1748779200623,NULL);
INSERT INTO "breakerboard_record" VALUES('settings','stock','{"tuning": {"reset_timeout": 45.0, "failure_rate": null}, "edition": 1748779200.6249142}',1748779200625,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','ledger','{"policy": {"failure_threshold": 3, "reset_timeout": 3600.0, "jitter": 0.0}}',1748779200632,NULL);
INSERT INTO "breakerboard_record" VALUES('circuit','ledger','{"state":"open","reason":"3 failures in a row","failed_probes":0,"good_probes":0,"probes_issued":0,"since":1748779200.6305,"retry_at":1748782800.6305,"written":1748779201.2644,"expires":1748786400.6305,"judged_at":1748779200.6360419,"next_turn":1748779202.1394157,"asked_at":1748779200.6394157,"phase":"8239ec4d","reset":"","last_error":"ConnectionError: no route","yielder":"","judge":"web-1:15900-d88608","ask":"b10e57fb","era":0.0,"edition":1748779201.2644,"writes":["c2ab13a6","897e1a3c","917410d8"],"pool":1,"unclaimed":0,"leases":[],"holders":{}}',1748779201265,1748786400.6305);
INSERT INTO "breakerboard_record" VALUES('settings','legacy','{"removed": true, "reset": "5149bf62a72b472a9037ae8ed3090fb4", "edition": 1748779201.279495}',1748779201279,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','legacy',NULL,1748779201279,NULL);
INSERT INTO "breakerboard_record" VALUES('circuit','search','{"state":"closed","reason":"","failed_probes":0,"good_probes":0,"probes_issued":0,"retry_at":1748760152.314343,"written":1748779201.2851157,"expires":1748815201.2851157,"judged_at":1748779201.285032,"next_turn":1748779201.385032,"phase":"","reset":"","last_error":"","yielder":"","judge":"web-1:15900-d88608","ask":"","era":0.0,"edition":1748779201.2851157,"writes":["ef508d17","40e16ae0"],"pool":0,"unclaimed":0,"leases":[],"holders":{}}',1748779201285,1.74881520128511571887e+09);
CREATE TABLE breakerboard_report (
        name TEXT NOT NULL, worker TEXT NOT NULL, data TEXT NOT NULL, expires REAL NOT NULL,
        PRIMARY KEY (name, worker));
INSERT INTO "breakerboard_report" VALUES('search','web-1:15900-d88608','{"state":"closed","era":0.0,"gone":true,"reason":"","last_error":"ConnectionError: no route","reset":"","host":"web-1","service":"shop","at":1748779201.2827291,"last_success":1748779200.6001332,"last_error_at":1748779200.6009202,"counts":{"calls":9,"failures":2,"slow":0,"refused":0,"shadowed":0,"seconds":0.0005339309936971404},"tally":{"window":[[1748779200.6001,9,2,0]],"burst":[[1748779200.6001,9,2,0]],"run":2,"recent":[[1748779200.6001,1748779200.6007],[1748779200.6008,1748779200.6009]],"run_started":1748779200.6001,"last_success":1748779200.6001,"last_bad":1748779200.6009,"quiet_until":1748779200.6009}}',1.74881520128272914885e+09);
INSERT INTO "breakerboard_report" VALUES('ledger','web-1:15900-d88608','{"state":"open","era":0.0,"gone":true,"reason":"3 failures in a row","last_error":"ConnectionError: no route","reset":"","host":"web-1","service":"shop","at":1748779201.2828019,"since":1748779200.6305,"retry_at":1748782800.6305,"last_error_at":1748779200.6305182,"counts":{"calls":3,"failures":3,"slow":0,"refused":0,"shadowed":0,"seconds":0.0003269340013503097},"tally":{"window":[],"burst":[],"run":0,"recent":[]}}',1748786400.6305);
CREATE INDEX breakerboard_record_version ON breakerboard_record (version);
CREATE INDEX breakerboard_journal_name ON breakerboard_journal (name);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('breakerboard_journal',8);
COMMIT;
