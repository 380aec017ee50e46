CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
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
INSERT INTO source VALUES('provisioner','00d533a1',1,-1798200066.272986,13,336,'scheduler/a348c474/142');
CREATE TABLE records (
	kind TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (kind, "key")
)
 WITHOUT ROWID

;
INSERT INTO records VALUES('demands','4b305c7d220f','{"needs":{"cpus":1,"memory_bytes":134217728,"gpus":0,"gpu_model":null,"functions":{},"device_type":null,"image":null,"local":false,"require":["zone=elsewhere"],"prefer":[],"tolerate":[],"attach":{},"spread":false,"gang":null,"owner":"steward","namespace":"default","priority":0,"rerun":true,"time_limit":null,"estimate":null,"disk_bytes":null,"is_staged":false,"uses_submit_side":false,"tool":null},"waiting":1,"since":1798200047.30597,"code":"node-not-ready"}');
INSERT INTO records VALUES('images','zip','{"name":"zip","type":"emu","functions":{"gzip":2},"file":null,"format":null,"uuid":null,"part":null,"owner":null}');
INSERT INTO records VALUES('runtime-applied','accelerator/1db5f641','43');
INSERT INTO records VALUES('runtime-applied','inventory/944cbbb7','51');
INSERT INTO records VALUES('runtime-applied','monitor/7d09ddde','14');
INSERT INTO records VALUES('runtime-applied','provisioner/00d533a1','11');
INSERT INTO records VALUES('runtime-applied','scheduler/a348c474','142');
INSERT INTO records VALUES('runtime-applied','worker:n1/954ca6e5','83');
INSERT INTO records VALUES('runtime-applied','workflow/a4b89b24','14');
INSERT INTO records VALUES('runtime-snapshot','at','1798200025.437443');
CREATE TABLE outbox (
	last_number INTEGER NOT NULL, 
	at DOUBLE NOT NULL, 
	causes TEXT NOT NULL, 
	packets BLOB NOT NULL, 
	PRIMARY KEY (last_number)
);
INSERT INTO outbox VALUES(3,1798200025.437443,'{}',CAST('refab.events.core-restored.provisioner.- 1 1 0 [{"specversion":"1.0","id":"provisioner/00d533a1/1","source":"provisioner/00d533a1","type":"core-restored","time":"2026-12-25T12:00:25.437443Z","data":{"core":"provisioner","configuration":{"settings":{"pilot_interval":1.0,"pilot_backoff":10.0,"pilot_tries":5,"pilot_missing_patience":120.0,"pilot_start_patience":600.0}},"away":0.0,"parts":1}}]
refab.events.state-recorded.provisioner.- 2 2 0 [{"specversion":"1.0","id":"provisioner/00d533a1/2","source":"provisioner/00d533a1","type":"state-recorded","time":"2026-12-25T12:00:25.437443Z","data":{"records":{}}}]
refab.events.step-recorded.provisioner.- 3 3 0 [{"specversion":"1.0","id":"provisioner/00d533a1/3","source":"provisioner/00d533a1","type":"step-recorded","time":"2026-12-25T12:00:25.437443Z","data":{"settings":"38c6a9930462","inputs":[{"id":"provisioner/00d533a1/3.restored","type":"restored","data":{}}],"outputs":null,"at":"2026-12-25T12:00:25.437443Z","raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(5,1798200032.067292,'{"inventory/944cbbb7": 4, "accelerator/1db5f641": 5}',CAST('refab.events.step-recorded.provisioner.- 4 5 0 [{"specversion":"1.0","id":"provisioner/00d533a1/4","source":"provisioner/00d533a1","type":"step-recorded","time":"2026-12-25T12:00:32.067292Z","data":{"settings":"38c6a9930462","inputs":["inventory/944cbbb7/4"],"outputs":null,"at":"2026-12-25T12:00:31.540974Z","raised":null}},{"specversion":"1.0","id":"provisioner/00d533a1/5","source":"provisioner/00d533a1","type":"step-recorded","time":"2026-12-25T12:00:32.067292Z","data":{"settings":"38c6a9930462","inputs":["accelerator/1db5f641/5"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(6,1798200041.992902,'{"scheduler/a348c474": 79}',CAST('refab.events.step-recorded.provisioner.- 6 6 0 [{"specversion":"1.0","id":"provisioner/00d533a1/6","source":"provisioner/00d533a1","type":"step-recorded","time":"2026-12-25T12:00:41.992902Z","data":{"settings":"38c6a9930462","inputs":["scheduler/a348c474/79"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(10,1798200043.401706,'{"inventory/944cbbb7": 35, "scheduler/a348c474": 87}',CAST('refab.events.step-recorded.provisioner.- 7 10 0 [{"specversion":"1.0","id":"provisioner/00d533a1/7","source":"provisioner/00d533a1","type":"step-recorded","time":"2026-12-25T12:00:43.401706Z","data":{"settings":"38c6a9930462","inputs":["inventory/944cbbb7/30"],"outputs":null,"at":"2026-12-25T12:00:42.301120Z","raised":null}},{"specversion":"1.0","id":"provisioner/00d533a1/8","source":"provisioner/00d533a1","type":"step-recorded","time":"2026-12-25T12:00:43.401706Z","data":{"settings":"38c6a9930462","inputs":["inventory/944cbbb7/33"],"outputs":null,"at":"2026-12-25T12:00:43.259145Z","raised":null}},{"specversion":"1.0","id":"provisioner/00d533a1/9","source":"provisioner/00d533a1","type":"step-recorded","time":"2026-12-25T12:00:43.401706Z","data":{"settings":"38c6a9930462","inputs":["inventory/944cbbb7/35"],"outputs":null,"at":"2026-12-25T12:00:43.313894Z","raised":null}},{"specversion":"1.0","id":"provisioner/00d533a1/10","source":"provisioner/00d533a1","type":"step-recorded","time":"2026-12-25T12:00:43.401706Z","data":{"settings":"38c6a9930462","inputs":["scheduler/a348c474/87"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(11,1798200047.30597,'{"scheduler/a348c474": 137}',CAST('refab.events.step-recorded.provisioner.- 11 11 0 [{"specversion":"1.0","id":"provisioner/00d533a1/11","source":"provisioner/00d533a1","type":"step-recorded","time":"2026-12-25T12:00:47.305970Z","data":{"settings":"38c6a9930462","inputs":["scheduler/a348c474/137"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(13,1798200065.230463,'{"inventory/944cbbb7": 50, "scheduler/a348c474": 140}',CAST('refab.events.step-recorded.provisioner.- 12 13 0 [{"specversion":"1.0","id":"provisioner/00d533a1/12","source":"provisioner/00d533a1","type":"step-recorded","time":"2026-12-25T12:01:05.230463Z","data":{"settings":"38c6a9930462","inputs":["inventory/944cbbb7/49","inventory/944cbbb7/50"],"outputs":null,"at":"2026-12-25T12:01:05.209968Z","raised":null}},{"specversion":"1.0","id":"provisioner/00d533a1/13","source":"provisioner/00d533a1","type":"step-recorded","time":"2026-12-25T12:01:05.230463Z","data":{"settings":"38c6a9930462","inputs":["scheduler/a348c474/140"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
