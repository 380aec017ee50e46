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
INSERT INTO source VALUES('monitor','7d09ddde',1,-1798200066.087994,14,11,'worker:n1/e81e0b0d/24');
CREATE TABLE records (
	kind TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (kind, "key")
)
 WITHOUT ROWID

;
INSERT INTO records VALUES('runtime-applied','worker:n1/e81e0b0d','24');
INSERT INTO records VALUES('runtime-snapshot','at','1798200022.154638');
CREATE TABLE outbox (
	last_number INTEGER NOT NULL, 
	at DOUBLE NOT NULL, 
	causes TEXT NOT NULL, 
	packets BLOB NOT NULL, 
	PRIMARY KEY (last_number)
);
INSERT INTO outbox VALUES(3,1798200022.154638,'{}',CAST('refab.events.core-restored.monitor.- 1 1 0 [{"specversion":"1.0","id":"monitor/7d09ddde/1","source":"monitor/7d09ddde","type":"core-restored","time":"2026-12-25T12:00:22.154638Z","data":{"core":"monitor","configuration":{"settings":{"usage_retention":2592000.0}},"away":0.0,"parts":1}}]
refab.events.state-recorded.monitor.- 2 2 0 [{"specversion":"1.0","id":"monitor/7d09ddde/2","source":"monitor/7d09ddde","type":"state-recorded","time":"2026-12-25T12:00:22.154638Z","data":{"records":{}}}]
refab.events.step-recorded.monitor.- 3 3 0 [{"specversion":"1.0","id":"monitor/7d09ddde/3","source":"monitor/7d09ddde","type":"step-recorded","time":"2026-12-25T12:00:22.154638Z","data":{"settings":"a79553658b63","inputs":[{"id":"monitor/7d09ddde/3.restored","type":"restored","data":{}}],"outputs":null,"at":"2026-12-25T12:00:22.154638Z","raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(4,1798200038.275574,'{}',CAST('refab.events.step-recorded.monitor.- 4 4 0 [{"specversion":"1.0","id":"monitor/7d09ddde/4","source":"monitor/7d09ddde","type":"step-recorded","time":"2026-12-25T12:00:38.275574Z","data":{"settings":"a79553658b63","inputs":["worker:n1/e81e0b0d/1","worker:n1/e81e0b0d/2"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(5,1798200038.91233,'{}',CAST('refab.events.step-recorded.monitor.- 5 5 0 [{"specversion":"1.0","id":"monitor/7d09ddde/5","source":"monitor/7d09ddde","type":"step-recorded","time":"2026-12-25T12:00:38.912330Z","data":{"settings":"a79553658b63","inputs":["worker:n1/e81e0b0d/3","worker:n1/e81e0b0d/4","worker:n1/e81e0b0d/5"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(6,1798200039.759164,'{}',CAST('refab.events.step-recorded.monitor.- 6 6 0 [{"specversion":"1.0","id":"monitor/7d09ddde/6","source":"monitor/7d09ddde","type":"step-recorded","time":"2026-12-25T12:00:39.759164Z","data":{"settings":"a79553658b63","inputs":["worker:n1/e81e0b0d/6","worker:n1/e81e0b0d/7"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(7,1798200040.210201,'{}',CAST('refab.events.step-recorded.monitor.- 7 7 0 [{"specversion":"1.0","id":"monitor/7d09ddde/7","source":"monitor/7d09ddde","type":"step-recorded","time":"2026-12-25T12:00:40.210201Z","data":{"settings":"a79553658b63","inputs":["worker:n1/e81e0b0d/8","worker:n1/e81e0b0d/9"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(8,1798200040.824006,'{}',CAST('refab.events.step-recorded.monitor.- 8 8 0 [{"specversion":"1.0","id":"monitor/7d09ddde/8","source":"monitor/7d09ddde","type":"step-recorded","time":"2026-12-25T12:00:40.824006Z","data":{"settings":"a79553658b63","inputs":["worker:n1/e81e0b0d/10","worker:n1/e81e0b0d/11","worker:n1/e81e0b0d/12","worker:n1/e81e0b0d/13","worker:n1/e81e0b0d/14"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(9,1798200041.1142,'{}',CAST('refab.events.step-recorded.monitor.- 9 9 0 [{"specversion":"1.0","id":"monitor/7d09ddde/9","source":"monitor/7d09ddde","type":"step-recorded","time":"2026-12-25T12:00:41.114200Z","data":{"settings":"a79553658b63","inputs":["worker:n1/e81e0b0d/15","worker:n1/e81e0b0d/16","worker:n1/e81e0b0d/17"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(10,1798200041.618785,'{}',CAST('refab.events.step-recorded.monitor.- 10 10 0 [{"specversion":"1.0","id":"monitor/7d09ddde/10","source":"monitor/7d09ddde","type":"step-recorded","time":"2026-12-25T12:00:41.618785Z","data":{"settings":"a79553658b63","inputs":["worker:n1/e81e0b0d/18"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(11,1798200041.901814,'{}',CAST('refab.events.step-recorded.monitor.- 11 11 0 [{"specversion":"1.0","id":"monitor/7d09ddde/11","source":"monitor/7d09ddde","type":"step-recorded","time":"2026-12-25T12:00:41.901814Z","data":{"settings":"a79553658b63","inputs":["worker:n1/e81e0b0d/19","worker:n1/e81e0b0d/20"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(12,1798200043.798841,'{}',CAST('refab.events.step-recorded.monitor.- 12 12 0 [{"specversion":"1.0","id":"monitor/7d09ddde/12","source":"monitor/7d09ddde","type":"step-recorded","time":"2026-12-25T12:00:43.798841Z","data":{"settings":"a79553658b63","inputs":["worker:n1/e81e0b0d/21","worker:n1/e81e0b0d/22"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(13,1798200046.265309,'{}',CAST('refab.events.step-recorded.monitor.- 13 13 0 [{"specversion":"1.0","id":"monitor/7d09ddde/13","source":"monitor/7d09ddde","type":"step-recorded","time":"2026-12-25T12:00:46.265309Z","data":{"settings":"a79553658b63","inputs":["worker:n1/e81e0b0d/23"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(14,1798200046.683465,'{}',CAST('refab.events.step-recorded.monitor.- 14 14 0 [{"specversion":"1.0","id":"monitor/7d09ddde/14","source":"monitor/7d09ddde","type":"step-recorded","time":"2026-12-25T12:00:46.683465Z","data":{"settings":"a79553658b63","inputs":["worker:n1/e81e0b0d/24"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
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
INSERT INTO peaks VALUES('1',1,1798200038.275574,311296,0.015317286652078776,NULL,'steward/plain');
INSERT INTO peaks VALUES('2.1',1,1798200038.91233,262144,0.03036437246963563,NULL,'steward/array');
INSERT INTO peaks VALUES('2.2',1,1798200038.91233,299008,0.013181019332161687,'{"method":"cgroup v1","peak_at":"2026-12-25T12:00:38.612397Z","peak_is_lower_bound":false,"resident_bytes":176128,"virtual_bytes":2654208,"file_cache_bytes":8192,"cpu_seconds":0.0015,"overused":[]}',NULL);
INSERT INTO peaks VALUES('2.3',1,1798200039.759164,360448,0.023636363636363636,NULL,'steward/array');
INSERT INTO peaks VALUES('3',1,1798200040.210201,262144,0.046413502109704644,'{"method":"cgroup v1","peak_at":"2026-12-25T12:00:39.907278Z","peak_is_lower_bound":false,"resident_bytes":0,"virtual_bytes":null,"file_cache_bytes":null,"cpu_seconds":0.0011,"overused":[]}',NULL);
INSERT INTO peaks VALUES('3',2,1798200040.210201,262144,0.05759162303664922,'{"method":"cgroup v1","peak_at":"2026-12-25T12:00:40.126194Z","peak_is_lower_bound":false,"resident_bytes":0,"virtual_bytes":null,"file_cache_bytes":null,"cpu_seconds":0.0011,"overused":[]}',NULL);
INSERT INTO peaks VALUES('4',1,1798200041.901814,487424,0.002038576132977889,NULL,'steward/measured');
INSERT INTO peaks VALUES('5',1,1798200043.798841,172032,0.014725568942436413,NULL,'steward/compress');
INSERT INTO peaks VALUES('7',1,1798200046.265309,262144,0.03052064631956912,NULL,'steward/first');
INSERT INTO peaks VALUES('8',1,1798200046.683465,262144,0.0611353711790393,'{"method":"cgroup v1","peak_at":"2026-12-25T12:00:46.387848Z","peak_is_lower_bound":false,"resident_bytes":0,"virtual_bytes":null,"file_cache_bytes":null,"cpu_seconds":0.0014,"overused":[]}',NULL);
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
INSERT INTO points VALUES('1',1,1,1798200037.883148,311296,0.0);
INSERT INTO points VALUES('1',1,2,1798200037.906963,285696,0.0014);
INSERT INTO points VALUES('2.2',1,2,1798200038.63085,299008,0.0015);
INSERT INTO points VALUES('2.3',1,1,1798200039.430256,360448,0.0013);
INSERT INTO points VALUES('4',1,1,1798200040.5359,393216,0.0);
INSERT INTO points VALUES('4',1,2,1798200040.555803,389120,0.0);
INSERT INTO points VALUES('4',1,3,1798200040.614399,299008,0.0);
INSERT INTO points VALUES('4',1,4,1798200040.678604,303104,0.0);
INSERT INTO points VALUES('4',1,5,1798200040.742356,303104,0.0);
INSERT INTO points VALUES('4',1,7,1798200040.803723,303104,0.0);
INSERT INTO points VALUES('4',1,9,1798200040.928005,303104,0.0);
INSERT INTO points VALUES('4',1,10,1798200041.052621,487424,0.0);
INSERT INTO points VALUES('4',1,14,1798200041.302012,487424,0.0);
INSERT INTO points VALUES('4',1,17,1798200041.559641,487424,0.0);
INSERT INTO points VALUES('4',1,18,1798200041.722378,487424,0.0026);
INSERT INTO points VALUES('5',1,1,1798200043.513301,172032,0.0011);
