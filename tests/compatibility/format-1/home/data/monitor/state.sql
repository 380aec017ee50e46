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
INSERT INTO source VALUES('monitor','1a7ce2e2',1,-1798199596.1549969,12,9,'worker:n1/b161a251/19');
CREATE TABLE records (
	kind TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (kind, "key")
)
 WITHOUT ROWID

;
INSERT INTO records VALUES('runtime-applied','worker:n1/b161a251','19');
INSERT INTO records VALUES('runtime-snapshot','at','1798199570.575943');
CREATE TABLE outbox (
	last_number INTEGER NOT NULL, 
	at DOUBLE NOT NULL, 
	causes TEXT NOT NULL, 
	packets BLOB NOT NULL, 
	PRIMARY KEY (last_number)
);
INSERT INTO outbox VALUES(3,1798199570.575943,'{}',CAST('refab.events.core-restored.monitor.- 1 1 0 [{"specversion":"1.0","id":"monitor/1a7ce2e2/1","source":"monitor/1a7ce2e2","type":"core-restored","time":"2026-12-25T11:52:50.575943Z","data":{"core":"monitor","configuration":{"settings":{"usage_retention":2592000.0}},"away":0.0,"parts":1}}]
refab.events.state-recorded.monitor.- 2 2 0 [{"specversion":"1.0","id":"monitor/1a7ce2e2/2","source":"monitor/1a7ce2e2","type":"state-recorded","time":"2026-12-25T11:52:50.575943Z","data":{"records":{}}}]
refab.events.step-recorded.monitor.- 3 3 0 [{"specversion":"1.0","id":"monitor/1a7ce2e2/3","source":"monitor/1a7ce2e2","type":"step-recorded","time":"2026-12-25T11:52:50.575943Z","data":{"settings":"a79553658b63","inputs":[{"id":"monitor/1a7ce2e2/3.restored","type":"restored","data":{}}],"outputs":null,"at":"2026-12-25T11:52:50.575943Z","raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(4,1798199578.615967,'{}',CAST('refab.events.step-recorded.monitor.- 4 4 0 [{"specversion":"1.0","id":"monitor/1a7ce2e2/4","source":"monitor/1a7ce2e2","type":"step-recorded","time":"2026-12-25T11:52:58.615967Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b161a251/1"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(5,1798199578.956105,'{}',CAST('refab.events.step-recorded.monitor.- 5 5 0 [{"specversion":"1.0","id":"monitor/1a7ce2e2/5","source":"monitor/1a7ce2e2","type":"step-recorded","time":"2026-12-25T11:52:58.956105Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b161a251/2","worker:n1/b161a251/3"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(6,1798199579.461155,'{}',CAST('refab.events.step-recorded.monitor.- 6 6 0 [{"specversion":"1.0","id":"monitor/1a7ce2e2/6","source":"monitor/1a7ce2e2","type":"step-recorded","time":"2026-12-25T11:52:59.461155Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b161a251/4","worker:n1/b161a251/5","worker:n1/b161a251/6"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(7,1798199580.055565,'{}',CAST('refab.events.step-recorded.monitor.- 7 7 0 [{"specversion":"1.0","id":"monitor/1a7ce2e2/7","source":"monitor/1a7ce2e2","type":"step-recorded","time":"2026-12-25T11:53:00.055565Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b161a251/7","worker:n1/b161a251/8","worker:n1/b161a251/9","worker:n1/b161a251/10"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(8,1798199580.362495,'{}',CAST('refab.events.step-recorded.monitor.- 8 8 0 [{"specversion":"1.0","id":"monitor/1a7ce2e2/8","source":"monitor/1a7ce2e2","type":"step-recorded","time":"2026-12-25T11:53:00.362495Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b161a251/11","worker:n1/b161a251/12","worker:n1/b161a251/13"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(9,1798199580.848805,'{}',CAST('refab.events.step-recorded.monitor.- 9 9 0 [{"specversion":"1.0","id":"monitor/1a7ce2e2/9","source":"monitor/1a7ce2e2","type":"step-recorded","time":"2026-12-25T11:53:00.848805Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b161a251/14","worker:n1/b161a251/15"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(10,1798199581.150771,'{}',CAST('refab.events.step-recorded.monitor.- 10 10 0 [{"specversion":"1.0","id":"monitor/1a7ce2e2/10","source":"monitor/1a7ce2e2","type":"step-recorded","time":"2026-12-25T11:53:01.150771Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b161a251/16"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(11,1798199582.394123,'{}',CAST('refab.events.step-recorded.monitor.- 11 11 0 [{"specversion":"1.0","id":"monitor/1a7ce2e2/11","source":"monitor/1a7ce2e2","type":"step-recorded","time":"2026-12-25T11:53:02.394123Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b161a251/17"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(12,1798199583.50267,'{}',CAST('refab.events.step-recorded.monitor.- 12 12 0 [{"specversion":"1.0","id":"monitor/1a7ce2e2/12","source":"monitor/1a7ce2e2","type":"step-recorded","time":"2026-12-25T11:53:03.502670Z","data":{"settings":"a79553658b63","inputs":["worker:n1/b161a251/18","worker:n1/b161a251/19"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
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
INSERT INTO peaks VALUES('1',1,1798199578.615967,262144,0.11392405063291138,NULL,'steward/plain');
INSERT INTO peaks VALUES('2.1',1,1798199578.956105,262144,0.06614785992217899,NULL,'steward/array');
INSERT INTO peaks VALUES('2.2',1,1798199578.956105,262144,0.09289617486338797,'{"method":"cgroup v1","peak_at":"2026-12-25T11:52:58.676728Z","peak_is_lower_bound":false,"resident_bytes":0,"virtual_bytes":null,"file_cache_bytes":null,"cpu_seconds":0.0017,"overused":[]}',NULL);
INSERT INTO peaks VALUES('2.3',1,1798199579.461155,262144,0.0427807486631016,NULL,'steward/array');
INSERT INTO peaks VALUES('3',1,1798199579.461155,262144,0.1794871794871795,'{"method":"cgroup v1","peak_at":"2026-12-25T11:52:59.278344Z","peak_is_lower_bound":false,"resident_bytes":0,"virtual_bytes":null,"file_cache_bytes":null,"cpu_seconds":0.0014,"overused":[]}',NULL);
INSERT INTO peaks VALUES('3',2,1798199579.461155,262144,0.17333333333333334,'{"method":"cgroup v1","peak_at":"2026-12-25T11:52:59.430404Z","peak_is_lower_bound":false,"resident_bytes":0,"virtual_bytes":null,"file_cache_bytes":null,"cpu_seconds":0.0013,"overused":[]}',NULL);
INSERT INTO peaks VALUES('4',1,1798199581.150771,589824,0.0026139519686325767,NULL,'steward/measured');
INSERT INTO peaks VALUES('5',1,1798199582.394123,262144,0.08522727272727272,NULL,'steward/compress');
INSERT INTO peaks VALUES('7',1,1798199583.50267,262144,0.04713804713804714,NULL,'steward/first');
INSERT INTO peaks VALUES('8',1,1798199583.50267,262144,0.1414141414141414,'{"method":"cgroup v1","peak_at":"2026-12-25T11:53:03.329397Z","peak_is_lower_bound":false,"resident_bytes":0,"virtual_bytes":null,"file_cache_bytes":null,"cpu_seconds":0.0014,"overused":[]}',NULL);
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
INSERT INTO points VALUES('4',1,2,1798199579.742973,536576,0.0);
INSERT INTO points VALUES('4',1,3,1798199579.801942,536576,0.0);
INSERT INTO points VALUES('4',1,4,1798199579.862246,536576,0.0);
INSERT INTO points VALUES('4',1,5,1798199579.927082,581632,0.0);
INSERT INTO points VALUES('4',1,7,1798199580.052091,585728,0.0);
INSERT INTO points VALUES('4',1,9,1798199580.180981,589824,0.0);
INSERT INTO points VALUES('4',1,11,1798199580.302482,589824,0.0);
INSERT INTO points VALUES('4',1,14,1798199580.54922,589824,0.0);
INSERT INTO points VALUES('4',1,17,1798199580.799954,589824,0.0);
INSERT INTO points VALUES('4',1,18,1798199580.874736,589824,0.0032);
