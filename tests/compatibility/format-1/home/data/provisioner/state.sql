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
INSERT INTO source VALUES('provisioner','bfd9a591',1,-1798199596.266,13,284,'scheduler/e198c5bc/126');
CREATE TABLE records (
	kind TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (kind, "key")
)
 WITHOUT ROWID

;
INSERT INTO records VALUES('demands','4b305c7d220f','{"needs":{"cpus":1,"memory_bytes":134217728,"gpus":0,"gpu_model":null,"functions":{},"device_type":null,"image":null,"local":false,"require":["zone=elsewhere"],"prefer":[],"tolerate":[],"attach":{},"spread":false,"gang":null,"owner":"steward","namespace":"default","priority":0,"rerun":true,"time_limit":null,"estimate":null,"disk_bytes":null,"is_staged":false,"uses_submit_side":false,"tool":null},"waiting":1,"since":1798199583.676934,"code":"node-not-ready"}');
INSERT INTO records VALUES('images','zip','{"name":"zip","type":"emu","functions":{"gzip":2},"file":null,"format":null,"uuid":null,"part":null,"owner":null}');
INSERT INTO records VALUES('runtime-applied','accelerator/69b55cef','36');
INSERT INTO records VALUES('runtime-applied','inventory/4cfda0f2','42');
INSERT INTO records VALUES('runtime-applied','monitor/1a7ce2e2','12');
INSERT INTO records VALUES('runtime-applied','provisioner/bfd9a591','11');
INSERT INTO records VALUES('runtime-applied','scheduler/e198c5bc','126');
INSERT INTO records VALUES('runtime-applied','worker:n1/c580c528','70');
INSERT INTO records VALUES('runtime-applied','workflow/97f7236e','14');
INSERT INTO records VALUES('runtime-snapshot','at','1798199572.159412');
CREATE TABLE outbox (
	last_number INTEGER NOT NULL, 
	at DOUBLE NOT NULL, 
	causes TEXT NOT NULL, 
	packets BLOB NOT NULL, 
	PRIMARY KEY (last_number)
);
INSERT INTO outbox VALUES(3,1798199572.159412,'{}',CAST('refab.events.core-restored.provisioner.- 1 1 0 [{"specversion":"1.0","id":"provisioner/bfd9a591/1","source":"provisioner/bfd9a591","type":"core-restored","time":"2026-12-25T11:52:52.159412Z","data":{"core":"provisioner","configuration":{"settings":{"pilot_interval":1.0,"pilot_backoff":10.0,"pilot_tries":5,"pilot_missing_patience":120.0,"pilot_start_patience":600.0}},"away":0.0,"parts":1}}]
refab.events.state-recorded.provisioner.- 2 2 0 [{"specversion":"1.0","id":"provisioner/bfd9a591/2","source":"provisioner/bfd9a591","type":"state-recorded","time":"2026-12-25T11:52:52.159412Z","data":{"records":{}}}]
refab.events.step-recorded.provisioner.- 3 3 0 [{"specversion":"1.0","id":"provisioner/bfd9a591/3","source":"provisioner/bfd9a591","type":"step-recorded","time":"2026-12-25T11:52:52.159412Z","data":{"settings":"38c6a9930462","inputs":[{"id":"provisioner/bfd9a591/3.restored","type":"restored","data":{}}],"outputs":null,"at":"2026-12-25T11:52:52.159412Z","raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(5,1798199575.176988,'{"inventory/4cfda0f2": 4, "accelerator/69b55cef": 5}',CAST('refab.events.step-recorded.provisioner.- 4 5 0 [{"specversion":"1.0","id":"provisioner/bfd9a591/4","source":"provisioner/bfd9a591","type":"step-recorded","time":"2026-12-25T11:52:55.176988Z","data":{"settings":"38c6a9930462","inputs":["inventory/4cfda0f2/4"],"outputs":null,"at":"2026-12-25T11:52:53.692505Z","raised":null}},{"specversion":"1.0","id":"provisioner/bfd9a591/5","source":"provisioner/bfd9a591","type":"step-recorded","time":"2026-12-25T11:52:55.176988Z","data":{"settings":"38c6a9930462","inputs":["accelerator/69b55cef/5"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(6,1798199581.183142,'{"scheduler/e198c5bc": 69}',CAST('refab.events.step-recorded.provisioner.- 6 6 0 [{"specversion":"1.0","id":"provisioner/bfd9a591/6","source":"provisioner/bfd9a591","type":"step-recorded","time":"2026-12-25T11:53:01.183142Z","data":{"settings":"38c6a9930462","inputs":["scheduler/e198c5bc/69"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(10,1798199582.113747,'{"inventory/4cfda0f2": 30, "scheduler/e198c5bc": 76}',CAST('refab.events.step-recorded.provisioner.- 7 10 0 [{"specversion":"1.0","id":"provisioner/bfd9a591/7","source":"provisioner/bfd9a591","type":"step-recorded","time":"2026-12-25T11:53:02.113747Z","data":{"settings":"38c6a9930462","inputs":["inventory/4cfda0f2/25"],"outputs":null,"at":"2026-12-25T11:53:01.312065Z","raised":null}},{"specversion":"1.0","id":"provisioner/bfd9a591/8","source":"provisioner/bfd9a591","type":"step-recorded","time":"2026-12-25T11:53:02.113747Z","data":{"settings":"38c6a9930462","inputs":["inventory/4cfda0f2/28"],"outputs":null,"at":"2026-12-25T11:53:02.016066Z","raised":null}},{"specversion":"1.0","id":"provisioner/bfd9a591/9","source":"provisioner/bfd9a591","type":"step-recorded","time":"2026-12-25T11:53:02.113747Z","data":{"settings":"38c6a9930462","inputs":["inventory/4cfda0f2/30"],"outputs":null,"at":"2026-12-25T11:53:02.029344Z","raised":null}},{"specversion":"1.0","id":"provisioner/bfd9a591/10","source":"provisioner/bfd9a591","type":"step-recorded","time":"2026-12-25T11:53:02.113747Z","data":{"settings":"38c6a9930462","inputs":["scheduler/e198c5bc/76"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(11,1798199583.676934,'{"scheduler/e198c5bc": 121}',CAST('refab.events.step-recorded.provisioner.- 11 11 0 [{"specversion":"1.0","id":"provisioner/bfd9a591/11","source":"provisioner/bfd9a591","type":"step-recorded","time":"2026-12-25T11:53:03.676934Z","data":{"settings":"38c6a9930462","inputs":["scheduler/e198c5bc/121"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(13,1798199595.114961,'{"inventory/4cfda0f2": 41, "scheduler/e198c5bc": 124}',CAST('refab.events.step-recorded.provisioner.- 12 13 0 [{"specversion":"1.0","id":"provisioner/bfd9a591/12","source":"provisioner/bfd9a591","type":"step-recorded","time":"2026-12-25T11:53:15.114961Z","data":{"settings":"38c6a9930462","inputs":["inventory/4cfda0f2/40","inventory/4cfda0f2/41"],"outputs":null,"at":"2026-12-25T11:53:15.070720Z","raised":null}},{"specversion":"1.0","id":"provisioner/bfd9a591/13","source":"provisioner/bfd9a591","type":"step-recorded","time":"2026-12-25T11:53:15.114961Z","data":{"settings":"38c6a9930462","inputs":["scheduler/e198c5bc/124"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
