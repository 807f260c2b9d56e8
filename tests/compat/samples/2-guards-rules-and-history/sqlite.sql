BEGIN TRANSACTION;
CREATE TABLE breakerboard_head (
        id INTEGER PRIMARY KEY CHECK (id = 1), epoch TEXT NOT NULL, counter INTEGER NOT NULL,
        format INTEGER NOT NULL);
INSERT INTO "breakerboard_head" VALUES(1,'b4ca3c22769f5457fa3a426ffdbdf3f5',1748779201230,1);
CREATE TABLE breakerboard_journal (
        position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, name TEXT NOT NULL,
        at REAL NOT NULL, audit INTEGER NOT NULL, data TEXT NOT NULL);
INSERT INTO "breakerboard_journal" VALUES(1,'1928b3a6f9dd4a4ebc7a43e15b00d449','payments',1.74877920037844252583e+09,1,'{"worker": "web-1:15898-292ca7", "action": "force_open", "actor": "ann", "reason": "Zo\u00eb''s \"drill\" \\ 100% \ud83d\udd25", "details": {}}');
INSERT INTO "breakerboard_journal" VALUES(2,'72163e20284946d291117cc80b7e40b9','mail',1.74877920038285517697e+09,1,'{"worker": "web-1:15898-292ca7", "action": "force_close", "actor": "bob", "reason": "flaky checks", "details": {"duration": 7200.0}}');
INSERT INTO "breakerboard_journal" VALUES(3,'b73f65ff90a3439293743efb2530a637','maps',1.74877920038716816895e+09,1,'{"worker": "web-1:15898-292ca7", "action": "shadow", "actor": "bob", "reason": "", "details": {}}');
INSERT INTO "breakerboard_journal" VALUES(4,'4016feef6a2c45f18594c9b42e59ae2a','stock',1.74877920039450168612e+09,1,'{"worker": "web-1:15898-292ca7", "action": "tune", "actor": "ann", "reason": "", "details": {"reset_timeout": 45.0, "failure_rate": null}}');
INSERT INTO "breakerboard_journal" VALUES(5,'f5474f82954e4141ab445e93ed3597da','ledger',1.74877920103917407993e+09,0,'{"action": "open", "reason": "3 failures in a row", "worker": "web-1:15898-292ca7", "details": {"old": "closed", "last_error": "ConnectionError: no route", "shadow": false, "fleet": true}}');
INSERT INTO "breakerboard_journal" VALUES(6,'a34d2021db174edcb2f8c9f2719ac159','legacy',1.74877920105879068376e+09,1,'{"worker": "web-1:15898-292ca7", "action": "add", "actor": "ann", "reason": "ahead of the deploy", "details": {"window": 300.0}}');
INSERT INTO "breakerboard_journal" VALUES(7,'0bc44bff892b4bfeba65bf087517a90b','legacy',1.74877920106278300282e+09,1,'{"worker": "web-1:15898-292ca7", "action": "reset", "actor": "bob", "reason": "", "details": {}}');
INSERT INTO "breakerboard_journal" VALUES(8,'f49f707103754175b099d95a9efe8313','legacy',1.74877920106657624241e+09,1,'{"worker": "web-1:15898-292ca7", "action": "remove", "actor": "cy", "reason": "retired", "details": {}}');
INSERT INTO "breakerboard_journal" VALUES(9,'ce28f8f52d75455daf33bcf65e562b69','quotes',1.74877920107381105421e+09,1,'{"worker": "web-1:15898-292ca7", "action": "tune", "actor": "ann", "reason": "", "details": {"timeout": 0.5, "objective": 0.999}}');
INSERT INTO "breakerboard_journal" VALUES(10,'8af1d4b8c67f446181dba3176719a497','(load shedding)',1.7487792010799467564e+09,1,'{"worker": "web-1:15898-292ca7", "action": "shed", "actor": "ann", "reason": "sale", "details": {"rule": "r636139", "share": 0.4, "breakers": ["feeds/*"], "services": ["shop"], "priorities": ["low"], "slower_than": 2.0, "duration": null}}');
INSERT INTO "breakerboard_journal" VALUES(11,'e498db197fbb494da845775d724a3138','(load shedding)',1.74877920108409905435e+09,1,'{"worker": "web-1:15898-292ca7", "action": "shed", "actor": "bob", "reason": "", "details": {"rule": "rff5554", "share": 1.0, "breakers": ["ended"], "services": ["*"], "priorities": ["low", "normal"], "slower_than": null, "duration": null}}');
INSERT INTO "breakerboard_journal" VALUES(12,'b6f15a7584004b6f9163f4df2b2f38d6','(load shedding)',1.74877920108780598638e+09,1,'{"worker": "web-1:15898-292ca7", "action": "unshed", "actor": "bob", "reason": "", "details": {"rule": "rff5554", "share": 1.0, "breakers": ["ended"], "services": ["*"], "priorities": ["low", "normal"], "slower_than": null}}');
INSERT INTO "breakerboard_journal" VALUES(13,'383ec90d14374167b6e263a749e01b50','rates',1.74877920109805440902e+09,1,'{"worker": "web-1:15898-292ca7", "action": "force_open", "actor": "ann", "reason": "", "details": {}}');
INSERT INTO "breakerboard_journal" VALUES(14,'d12355a0deea4962a89239907667d207','rates',1.74877920120194983483e+09,1,'{"worker": "web-1:15898-292ca7", "action": "release", "actor": "ann", "reason": "", "details": {}}');
CREATE TABLE breakerboard_page (
    shelf TEXT NOT NULL, name TEXT NOT NULL, data TEXT NOT NULL, expires REAL NOT NULL,
    PRIMARY KEY (shelf, name));
INSERT INTO "breakerboard_page" VALUES('minute:29146320','search','{"counts":{"calls":9,"failures":2,"seconds":0.00063},"latency":{"0":7,"12":1,"3":1}}',1748786460.0);
INSERT INTO "breakerboard_page" VALUES('hour:485772','search','{"counts":{"calls":9,"failures":2,"seconds":0.00063},"latency":{"0":7,"12":1,"3":1}}',1749042000.0);
INSERT INTO "breakerboard_page" VALUES('day:20240','search','{"counts":{"calls":9,"failures":2,"seconds":0.00063},"latency":{"0":7,"12":1,"3":1}}',1756771200.0);
INSERT INTO "breakerboard_page" VALUES('sparks','search','{"minutes":[[29146320,7,2]]}',1.75681440036959147458e+09);
INSERT INTO "breakerboard_page" VALUES('failures','search','{"failures":[{"type":"ConnectionError","place":"__main__:47 in call","times":2,"first":1748779200.3525612,"last":1748779200.3533857,"sample":"ConnectionError: no route"}]}',1.75681440036959147458e+09);
INSERT INTO "breakerboard_page" VALUES('totals','search','{"counts":{"calls":9,"failures":2,"seconds":0.00063},"latency":{"0":7,"12":1,"3":1},"first":1748779200.3695915}',1.75681440036959147458e+09);
INSERT INTO "breakerboard_page" VALUES('head','head','{"at":1748779201.2100468,"caught_up":1748779201.2100468,"pruned":1748779200.3695915,"pace":5.0,"size":200,"mark":"dde9c480"}',1.75681440121004676813e+09);
INSERT INTO "breakerboard_page" VALUES('minute:29146320','ledger','{"counts":{"calls":3,"failures":3,"seconds":0.000331},"latency":{"4":1,"1":1,"0":1}}',1748786460.0);
INSERT INTO "breakerboard_page" VALUES('hour:485772','ledger','{"counts":{"calls":3,"failures":3,"seconds":0.000331},"latency":{"4":1,"1":1,"0":1}}',1749042000.0);
INSERT INTO "breakerboard_page" VALUES('day:20240','ledger','{"counts":{"calls":3,"failures":3,"seconds":0.000331},"latency":{"4":1,"1":1,"0":1}}',1756771200.0);
INSERT INTO "breakerboard_page" VALUES('minute:29146320','rates','{"counts":{"calls":7,"failures":1,"seconds":0.000208},"latency":{"0":6,"4":1}}',1748786460.0);
INSERT INTO "breakerboard_page" VALUES('hour:485772','rates','{"counts":{"calls":7,"failures":1,"seconds":0.000208},"latency":{"0":6,"4":1}}',1749042000.0);
INSERT INTO "breakerboard_page" VALUES('day:20240','rates','{"counts":{"calls":7,"failures":1,"seconds":0.000208},"latency":{"0":6,"4":1}}',1756771200.0);
INSERT INTO "breakerboard_page" VALUES('sparks','ledger','{"minutes":[[29146320,0,3]]}',1.75681440121004676813e+09);
INSERT INTO "breakerboard_page" VALUES('failures','ledger','{"failures":[{"type":"ConnectionError","place":"__main__:47 in call","times":3,"first":1748779200.400194,"last":1748779200.4008765,"sample":"ConnectionError: no route"}]}',1.75681440121004676813e+09);
INSERT INTO "breakerboard_page" VALUES('sparks','rates','{"minutes":[[29146320,6,1]]}',1.75681440121004676813e+09);
INSERT INTO "breakerboard_page" VALUES('failures','rates','{"failures":[{"type":"ConnectionError","place":"__main__:47 in call","times":1,"first":1748779201.0916042,"last":1748779201.0916042,"sample":"ConnectionError: no route"}]}',1.75681440121004676813e+09);
INSERT INTO "breakerboard_page" VALUES('spells','rates','{"open":[],"forced":[[1748779201.098,1748779201.202]],"passing":[]}',1.75681440121004676813e+09);
INSERT INTO "breakerboard_page" VALUES('totals','ledger','{"counts":{"calls":3,"failures":3,"seconds":0.000331},"latency":{"4":1,"1":1,"0":1},"first":1748779201.2100468}',1.75681440121004676813e+09);
INSERT INTO "breakerboard_page" VALUES('totals','rates','{"counts":{"calls":7,"failures":1,"seconds":0.000208},"latency":{"0":6,"4":1},"first":1748779201.2100468}',1.75681440121004676813e+09);
INSERT INTO "breakerboard_page" VALUES('receipts','84435d09e1ee48f6','3',1.74886560123328042033e+09);
INSERT INTO "breakerboard_page" VALUES('deltas','rates:84435d09e1ee48f6:3','{"rates":{"label":"rates","minutes":{"29146320":{"counts":{"calls":3,"failures":1,"seconds":0.000229},"latency":{"0":2,"6":1}}},"failures":[{"type":"ConnectionError","place":"__main__:47 in call","times":1,"first":1748779201.2251472,"last":1748779201.2251472,"sample":"ConnectionError: no route"}]}}',1.75681440123328042024e+09);
CREATE TABLE breakerboard_record (
        kind TEXT NOT NULL, name TEXT NOT NULL, data TEXT, version INTEGER NOT NULL, expires REAL,
        PRIMARY KEY (kind, name));
INSERT INTO "breakerboard_record" VALUES('breaker','search','{"policy": {"window": 3600.0, "failure_rate": 0.25, "failure_statuses": "429, 500-599"}, "sources": {"window": "code", "failure_rate": "code", "failure_statuses": "code"}}',1748779200354,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','café/menü','{"policy": {"failure_threshold": null, "shared": false}, "sources": {"failure_threshold": "code", "shared": "code"}}',1748779200367,NULL);
INSERT INTO "breakerboard_record" VALUES('settings','payments','{"mode": "forced_open", "since": 1748779200.3784425, "until": null, "actor": "ann", "reason": "Zo\u00eb''s \"drill\" \\ 100% \ud83d\udd25", "switched": 1748779200.3784425, "past": {}, "edition": 1748779200.3784425}',1748779200379,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','payments','{}',1748779200379,NULL);
INSERT INTO "breakerboard_record" VALUES('settings','mail','{"mode": "forced_closed", "since": 1748779200.3828552, "until": 1748786400.3828552, "actor": "bob", "reason": "flaky checks", "switched": 1748779200.3828552, "past": {}, "edition": 1748779200.3828552}',1748779200383,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','mail','{}',1748779200383,NULL);
INSERT INTO "breakerboard_record" VALUES('settings','maps','{"mode": "shadow", "since": 1748779200.3871682, "until": null, "actor": "bob", "reason": "", "switched": 1748779200.3871682, "past": {}, "edition": 1748779200.3871682}',1748779200387,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','maps','{}',1748779200387,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','stock','{"policy": {"minimum_calls": 5, "reset_timeout": 10.0}, "sources": {"minimum_calls": "code", "reset_timeout": "code"}}',1748779200392,NULL);
INSERT INTO "breakerboard_record" VALUES('settings','stock','{"tuning": {"reset_timeout": 45.0, "failure_rate": null}, "past": {}, "edition": 1748779200.3945017}',1748779200395,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','ledger','{"policy": {"failure_threshold": 3, "reset_timeout": 3600.0, "jitter": 0.0}, "sources": {"failure_threshold": "code", "reset_timeout": "code", "jitter": "code"}}',1748779200403,NULL);
INSERT INTO "breakerboard_record" VALUES('circuit','ledger','{"state":"open","reason":"3 failures in a row","failed_probes":0,"good_probes":0,"probes_issued":0,"since":1748779200.4009,"retry_at":1748782800.4009,"written":1748779201.0391288,"expires":1748786400.4009,"judged_at":1748779200.4081259,"next_turn":1748779201.9119568,"asked_at":1748779200.4119568,"phase":"bb19452f","reset":"","last_error":"ConnectionError: no route","yielder":"","judge":"web-1:15898-292ca7","ask":"c341332a","era":0.0,"edition":1748779201.0391288,"writes":["db637f9a","bb642dbe","74db2a9e"],"pool":1,"unclaimed":0,"leases":[],"holders":{}}',1748779201039,1748786400.4009);
INSERT INTO "breakerboard_record" VALUES('settings','legacy','{"removed": true, "reset": "be1c019c5c2048d18b6250740755f96b", "past": {}, "edition": 1748779201.0665762}',1748779201067,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','legacy',NULL,1748779201067,NULL);
INSERT INTO "breakerboard_record" VALUES('breaker','quotes','{"policy": {"timeout": 2.0, "retries": 3, "max_concurrent": 4, "bulkhead": "host"}, "allows": ["retries", "timeout"], "sources": {"timeout": "code", "retries": "code", "max_concurrent": "code", "bulkhead": "code"}}',1748779201071,NULL);
INSERT INTO "breakerboard_record" VALUES('settings','quotes','{"tuning": {"timeout": 0.5, "objective": 0.999}, "past": {}, "edition": 1748779201.073811}',1748779201074,NULL);
INSERT INTO "breakerboard_record" VALUES('rule','r636139','{"share": 0.4, "breakers": ["feeds/*"], "services": ["shop"], "priorities": ["low"], "slower_than": 2.0, "actor": "ann", "reason": "sale", "edition": 1748779201.0799468, "slow": [], "until": null}',1748779201080,NULL);
INSERT INTO "breakerboard_record" VALUES('rule','rff5554','{"share": 1.0, "breakers": ["ended"], "services": ["*"], "priorities": ["low", "normal"], "slower_than": null, "actor": "bob", "reason": "", "edition": 1748779201.087806, "until": 1748779200.087806}',1748779201088,1.74938400008780598642e+09);
INSERT INTO "breakerboard_record" VALUES('breaker','rates','{"policy": {"failure_threshold": null}, "sources": {"failure_threshold": "code"}}',1748779201093,NULL);
INSERT INTO "breakerboard_record" VALUES('settings','rates','{"mode": "auto", "since": 1748779201.2019498, "until": null, "actor": "ann", "reason": "", "switched": 1748779201.2019498, "past": {"forced": [[1748779201.0980544, 1748779201.2019792]]}, "edition": 1748779201.2019498}',1748779201202,NULL);
INSERT INTO "breakerboard_record" VALUES('circuit','search','{"state":"closed","reason":"","failed_probes":0,"good_probes":0,"probes_issued":0,"retry_at":1748760148.3143435,"written":1748779201.2295153,"expires":1748815201.2295153,"judged_at":1748779201.2294276,"next_turn":1748779201.3294275,"phase":"","reset":"","last_error":"","yielder":"","judge":"web-1:15898-292ca7","ask":"","era":0.0,"edition":1748779201.2295153,"writes":["06e4b300","f9660f70"],"pool":0,"unclaimed":0,"leases":[],"holders":{}}',1748779201230,1.74881520122951531412e+09);
CREATE TABLE breakerboard_report (
        name TEXT NOT NULL, worker TEXT NOT NULL, data TEXT NOT NULL, expires REAL NOT NULL,
        PRIMARY KEY (name, worker));
INSERT INTO "breakerboard_report" VALUES('search','web-1:15898-292ca7','{"state":"closed","era":0.0,"gone":true,"last_error":"ConnectionError: no route","host":"web-1","service":"shop","at":1748779201.2264848,"last_success":1748779200.3521497,"last_error_at":1748779200.3533857,"began":1748779200.3521497,"counts":{"calls":9,"failures":2,"seconds":0.00063},"latency":{"0":7,"12":1,"3":1},"tally":{"window":[[1748779200.3521,9,2,0]],"burst":[[1748779200.3521,9,2,0]],"run":2,"recent":[[1748779200.3522,1748779200.3531],[1748779200.3532,1748779200.3534]],"run_started":1748779200.3522,"last_success":1748779200.3521,"last_bad":1748779200.3534,"quiet_until":1748779200.3534}}',1.74881520122648477554e+09);
INSERT INTO "breakerboard_report" VALUES('ledger','web-1:15898-292ca7','{"state":"open","era":0.0,"gone":true,"reason":"3 failures in a row","last_error":"ConnectionError: no route","host":"web-1","service":"shop","at":1748779201.226573,"since":1748779200.4009,"retry_at":1748782800.4009,"last_error_at":1748779200.4008765,"began":1748779200.4002616,"counts":{"calls":3,"failures":3,"seconds":0.000331},"latency":{"4":1,"1":1,"0":1},"tally":{"window":[],"burst":[],"run":0,"recent":[]}}',1748786400.4009);
INSERT INTO "breakerboard_report" VALUES('rates','web-1:15898-292ca7','{"state":"closed","era":0.0,"gone":true,"last_error":"ConnectionError: no route","host":"web-1","service":"shop","at":1748779201.2266238,"last_success":1748779201.22483,"last_error_at":1748779201.2251472,"began":1748779201.0914323,"counts":{"calls":10,"failures":2,"seconds":0.000437},"latency":{"0":8,"4":1,"6":1},"tally":{"window":[[1748779201.0914,10,2,0]],"burst":[[1748779201.0914,10,2,0]],"run":1,"recent":[[1748779201.2249,1748779201.2252]],"run_started":1748779201.2249,"last_success":1748779201.2248,"last_bad":1748779201.2252,"quiet_until":1748779201.2252}}',1.74877980122662377354e+09);
CREATE INDEX breakerboard_record_version ON breakerboard_record (version);
CREATE INDEX breakerboard_journal_name ON breakerboard_journal (name);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('breakerboard_journal',14);
COMMIT;
