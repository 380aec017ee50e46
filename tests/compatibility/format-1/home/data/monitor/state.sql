CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO alembic_version VALUES('monitor_1');
INSERT INTO alembic_version VALUES('runtime_1');
CREATE TABLE source (
	name TEXT NOT NULL, 
	incarnation TEXT NOT NULL, 
	epoch BIGINT NOT NULL, 
	lease_until DOUBLE NOT NULL, 
	last_number BIGINT NOT NULL, 
	read_sequence BIGINT NOT NULL, 
	read_id TEXT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO source VALUES('monitor','151321ef',1,-1798204277.2849872,11,8,'worker:n1/b9714685/19');
CREATE TABLE records (
	kind TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (kind, "key")
)
 WITHOUT ROWID

;
INSERT INTO records VALUES('runtime-applied','worker:n1/b9714685','19');
INSERT INTO records VALUES('runtime-snapshot','at','1798204269.12253');
CREATE TABLE outbox (
	last_number INTEGER NOT NULL, 
	at DOUBLE NOT NULL, 
	causes TEXT NOT NULL, 
	packets BLOB NOT NULL, 
	PRIMARY KEY (last_number)
);
INSERT INTO outbox VALUES(3,1798204269.12253,'{}',CAST('refab.events.core-restored.monitor.- 1 1 0 [{"specversion":"1.0","id":"monitor/151321ef/1","source":"monitor/151321ef","type":"core-restored","time":"2026-12-25T13:11:09.122530Z","data":{"core":"monitor","configuration":{"settings":{"usage_retention":2592000.0}},"away":0.0,"parts":1}}]
refab.events.state-recorded.monitor.- 2 2 0 [{"specversion":"1.0","id":"monitor/151321ef/2","source":"monitor/151321ef","type":"state-recorded","time":"2026-12-25T13:11:09.122530Z","data":{"records":{}}}]
refab.events.step-recorded.monitor.- 3 3 0 [{"specversion":"1.0","id":"monitor/151321ef/3","source":"monitor/151321ef","type":"step-recorded","time":"2026-12-25T13:11:09.122530Z","data":{"settings":"a79553658b63","inputs":[{"id":"monitor/151321ef/3.restored","type":"restored","data":{}}],"outputs":null,"at":"2026-12-25T13:11:09.122530Z","raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(4,1798204271.812618,'{}',CAST('refab.events.step-recorded.monitor.- 4 4 0 [{"specversion":"1.0","id":"monitor/151321ef/4","source":"monitor/151321ef","type":"step-recorded","time":"2026-12-25T13:11:11.812618Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b9714685/1","worker:n1/b9714685/2","worker:n1/b9714685/3","worker:n1/b9714685/4"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(5,1798204272.082422,'{}',CAST('refab.events.step-recorded.monitor.- 5 5 0 [{"specversion":"1.0","id":"monitor/151321ef/5","source":"monitor/151321ef","type":"step-recorded","time":"2026-12-25T13:11:12.082422Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b9714685/5","worker:n1/b9714685/6","worker:n1/b9714685/7"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(6,1798204272.34297,'{}',CAST('refab.events.step-recorded.monitor.- 6 6 0 [{"specversion":"1.0","id":"monitor/151321ef/6","source":"monitor/151321ef","type":"step-recorded","time":"2026-12-25T13:11:12.342970Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b9714685/8","worker:n1/b9714685/9","worker:n1/b9714685/10"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(7,1798204272.59685,'{}',CAST('refab.events.step-recorded.monitor.- 7 7 0 [{"specversion":"1.0","id":"monitor/151321ef/7","source":"monitor/151321ef","type":"step-recorded","time":"2026-12-25T13:11:12.596850Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b9714685/11","worker:n1/b9714685/12","worker:n1/b9714685/13"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(8,1798204273.096853,'{}',CAST('refab.events.step-recorded.monitor.- 8 8 0 [{"specversion":"1.0","id":"monitor/151321ef/8","source":"monitor/151321ef","type":"step-recorded","time":"2026-12-25T13:11:13.096853Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b9714685/14"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(9,1798204273.354571,'{}',CAST('refab.events.step-recorded.monitor.- 9 9 0 [{"specversion":"1.0","id":"monitor/151321ef/9","source":"monitor/151321ef","type":"step-recorded","time":"2026-12-25T13:11:13.354571Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b9714685/15","worker:n1/b9714685/16"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(10,1798204273.810731,'{}',CAST('refab.events.step-recorded.monitor.- 10 10 0 [{"specversion":"1.0","id":"monitor/151321ef/10","source":"monitor/151321ef","type":"step-recorded","time":"2026-12-25T13:11:13.810731Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b9714685/17"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(11,1798204274.154308,'{}',CAST('refab.events.step-recorded.monitor.- 11 11 0 [{"specversion":"1.0","id":"monitor/151321ef/11","source":"monitor/151321ef","type":"step-recorded","time":"2026-12-25T13:11:14.154308Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b9714685/18","worker:n1/b9714685/19"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
CREATE TABLE peaks (
	job TEXT NOT NULL, 
	attempt INTEGER NOT NULL, 
	at DOUBLE NOT NULL, 
	memory_bytes BIGINT NOT NULL, 
	cpus DOUBLE NOT NULL, 
	usage TEXT, 
	profile TEXT, 
	PRIMARY KEY (job, attempt)
)
 WITHOUT ROWID

;
INSERT INTO peaks VALUES('1',1,1798204271.812618,507904,0.057692307692307696,NULL,'steward/plain');
INSERT INTO peaks VALUES('2.1',1,1798204271.812618,262144,0.11650485436893203,NULL,'steward/array');
INSERT INTO peaks VALUES('2.2',1,1798204271.812618,262144,0.11111111111111112,'{"method":"cgroup v1","peak_at":"2026-12-25T13:11:11.628640Z","peak_is_lower_bound":false,"resident_bytes":0,"virtual_bytes":null,"file_cache_bytes":null,"cpu_seconds":0.001,"overused":[]}',NULL);
INSERT INTO peaks VALUES('2.3',1,1798204271.812618,262144,0.0703125,NULL,'steward/array');
INSERT INTO peaks VALUES('3',1,1798204272.082422,262144,0.1764705882352941,'{"method":"cgroup v1","peak_at":"2026-12-25T13:11:11.822431Z","peak_is_lower_bound":false,"resident_bytes":0,"virtual_bytes":null,"file_cache_bytes":null,"cpu_seconds":0.0012,"overused":[]}',NULL);
INSERT INTO peaks VALUES('3',2,1798204272.082422,262144,0.47368421052631576,'{"method":"cgroup v1","peak_at":"2026-12-25T13:11:11.865178Z","peak_is_lower_bound":false,"resident_bytes":0,"virtual_bytes":null,"file_cache_bytes":null,"cpu_seconds":0.0009,"overused":[]}',NULL);
INSERT INTO peaks VALUES('4',1,1798204273.354571,655360,0.0017389864193441537,NULL,'steward/measured');
INSERT INTO peaks VALUES('5',1,1798204273.810731,262144,0.20689655172413793,NULL,'steward/compress');
INSERT INTO peaks VALUES('7',1,1798204274.154308,258048,0.13095238095238096,NULL,'steward/first');
INSERT INTO peaks VALUES('8',1,1798204274.154308,262144,0.4444444444444445,'{"method":"cgroup v1","peak_at":"2026-12-25T13:11:13.961194Z","peak_is_lower_bound":false,"resident_bytes":0,"virtual_bytes":null,"file_cache_bytes":null,"cpu_seconds":0.0008,"overused":[]}',NULL);
CREATE INDEX peaks_by_profile ON peaks (profile, at);
CREATE TABLE points (
	job TEXT NOT NULL, 
	attempt INTEGER NOT NULL, 
	slot INTEGER NOT NULL, 
	at DOUBLE NOT NULL, 
	memory_bytes BIGINT NOT NULL, 
	cpu_seconds DOUBLE NOT NULL, 
	PRIMARY KEY (job, attempt, slot)
)
 WITHOUT ROWID

;
INSERT INTO points VALUES('4',1,1,1798204271.986488,655360,0.0);
INSERT INTO points VALUES('4',1,3,1798204272.049184,647168,0.0);
INSERT INTO points VALUES('4',1,4,1798204272.111137,647168,0.0);
INSERT INTO points VALUES('4',1,5,1798204272.174022,647168,0.0);
INSERT INTO points VALUES('4',1,7,1798204272.298411,647168,0.0);
INSERT INTO points VALUES('4',1,9,1798204272.42354,647168,0.0);
INSERT INTO points VALUES('4',1,11,1798204272.548421,651264,0.0);
INSERT INTO points VALUES('4',1,14,1798204272.800875,651264,0.0);
INSERT INTO points VALUES('4',1,17,1798204273.057064,651264,0.0);
INSERT INTO points VALUES('4',1,18,1798204273.11159,651264,0.0021);
