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
INSERT INTO source VALUES('provisioner','fa961cd8',1,-1798204277.364005,13,284,'scheduler/47093081/124');
CREATE TABLE records (
	kind TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (kind, "key")
)
 WITHOUT ROWID

;
INSERT INTO records VALUES('demands','4b305c7d220f','{"needs":{"cpus":1,"memory_bytes":134217728,"gpus":0,"gpu_model":null,"functions":{},"device_type":null,"image":null,"local":false,"require":["zone=elsewhere"],"prefer":[],"tolerate":[],"attach":{},"spread":false,"gang":null,"owner":"steward","namespace":"default","priority":0,"rerun":true,"time_limit":null,"estimate":null,"disk_bytes":null,"is_staged":false,"uses_submit_side":false,"tool":null},"waiting":1,"since":1798204274.139287,"code":"node-not-ready"}');
INSERT INTO records VALUES('images','zip','{"name":"zip","type":"emu","functions":{"gzip":2},"file":null,"format":null,"uuid":null,"part":null,"owner":null}');
INSERT INTO records VALUES('runtime-applied','accelerator/0ca28de6','36');
INSERT INTO records VALUES('runtime-applied','inventory/df5119e7','41');
INSERT INTO records VALUES('runtime-applied','monitor/151321ef','11');
INSERT INTO records VALUES('runtime-applied','provisioner/fa961cd8','11');
INSERT INTO records VALUES('runtime-applied','scheduler/47093081','124');
INSERT INTO records VALUES('runtime-applied','worker:n1/e41b68ff','69');
INSERT INTO records VALUES('runtime-applied','workflow/1618584a','14');
INSERT INTO records VALUES('runtime-snapshot','at','1798204269.439436');
CREATE TABLE outbox (
	last_number INTEGER NOT NULL, 
	at DOUBLE NOT NULL, 
	causes TEXT NOT NULL, 
	packets BLOB NOT NULL, 
	PRIMARY KEY (last_number)
);
INSERT INTO outbox VALUES(3,1798204269.439436,'{}',CAST('refab.events.core-restored.provisioner.- 1 1 0 [{"specversion":"1.0","id":"provisioner/fa961cd8/1","source":"provisioner/fa961cd8","type":"core-restored","time":"2026-12-25T13:11:09.439436Z","data":{"core":"provisioner","configuration":{"settings":{"pilot_interval":1.0,"pilot_backoff":10.0,"pilot_tries":5,"pilot_missing_patience":120.0,"pilot_start_patience":600.0}},"away":0.0,"parts":1}}]
refab.events.state-recorded.provisioner.- 2 2 0 [{"specversion":"1.0","id":"provisioner/fa961cd8/2","source":"provisioner/fa961cd8","type":"state-recorded","time":"2026-12-25T13:11:09.439436Z","data":{"records":{}}}]
refab.events.step-recorded.provisioner.- 3 3 0 [{"specversion":"1.0","id":"provisioner/fa961cd8/3","source":"provisioner/fa961cd8","type":"step-recorded","time":"2026-12-25T13:11:09.439436Z","data":{"settings":"38c6a9930462","inputs":[{"id":"provisioner/fa961cd8/3.restored","type":"restored","data":{}}],"outputs":null,"at":"2026-12-25T13:11:09.439436Z","raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(5,1798204270.727008,'{"inventory/df5119e7": 4, "accelerator/0ca28de6": 5}',CAST('refab.events.step-recorded.provisioner.- 4 5 0 [{"specversion":"1.0","id":"provisioner/fa961cd8/4","source":"provisioner/fa961cd8","type":"step-recorded","time":"2026-12-25T13:11:10.727008Z","data":{"settings":"38c6a9930462","inputs":["inventory/df5119e7/4"],"outputs":null,"at":"2026-12-25T13:11:10.025989Z","raised":null}},{"specversion":"1.0","id":"provisioner/fa961cd8/5","source":"provisioner/fa961cd8","type":"step-recorded","time":"2026-12-25T13:11:10.727008Z","data":{"settings":"38c6a9930462","inputs":["accelerator/0ca28de6/5"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(6,1798204273.214683,'{"scheduler/47093081": 66}',CAST('refab.events.step-recorded.provisioner.- 6 6 0 [{"specversion":"1.0","id":"provisioner/fa961cd8/6","source":"provisioner/fa961cd8","type":"step-recorded","time":"2026-12-25T13:11:13.214683Z","data":{"settings":"38c6a9930462","inputs":["scheduler/47093081/66"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(10,1798204273.534131,'{"inventory/df5119e7": 29, "scheduler/47093081": 74}',CAST('refab.events.step-recorded.provisioner.- 7 10 0 [{"specversion":"1.0","id":"provisioner/fa961cd8/7","source":"provisioner/fa961cd8","type":"step-recorded","time":"2026-12-25T13:11:13.534131Z","data":{"settings":"38c6a9930462","inputs":["inventory/df5119e7/24"],"outputs":null,"at":"2026-12-25T13:11:13.277721Z","raised":null}},{"specversion":"1.0","id":"provisioner/fa961cd8/8","source":"provisioner/fa961cd8","type":"step-recorded","time":"2026-12-25T13:11:13.534131Z","data":{"settings":"38c6a9930462","inputs":["inventory/df5119e7/27"],"outputs":null,"at":"2026-12-25T13:11:13.503765Z","raised":null}},{"specversion":"1.0","id":"provisioner/fa961cd8/9","source":"provisioner/fa961cd8","type":"step-recorded","time":"2026-12-25T13:11:13.534131Z","data":{"settings":"38c6a9930462","inputs":["inventory/df5119e7/29"],"outputs":null,"at":"2026-12-25T13:11:13.517794Z","raised":null}},{"specversion":"1.0","id":"provisioner/fa961cd8/10","source":"provisioner/fa961cd8","type":"step-recorded","time":"2026-12-25T13:11:13.534131Z","data":{"settings":"38c6a9930462","inputs":["scheduler/47093081/74"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(11,1798204274.139287,'{"scheduler/47093081": 119}',CAST('refab.events.step-recorded.provisioner.- 11 11 0 [{"specversion":"1.0","id":"provisioner/fa961cd8/11","source":"provisioner/fa961cd8","type":"step-recorded","time":"2026-12-25T13:11:14.139287Z","data":{"settings":"38c6a9930462","inputs":["scheduler/47093081/119"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(13,1798204277.118417,'{"inventory/df5119e7": 40, "scheduler/47093081": 122}',CAST('refab.events.step-recorded.provisioner.- 12 13 0 [{"specversion":"1.0","id":"provisioner/fa961cd8/12","source":"provisioner/fa961cd8","type":"step-recorded","time":"2026-12-25T13:11:17.118417Z","data":{"settings":"38c6a9930462","inputs":["inventory/df5119e7/39","inventory/df5119e7/40"],"outputs":null,"at":"2026-12-25T13:11:17.115962Z","raised":null}},{"specversion":"1.0","id":"provisioner/fa961cd8/13","source":"provisioner/fa961cd8","type":"step-recorded","time":"2026-12-25T13:11:17.118417Z","data":{"settings":"38c6a9930462","inputs":["scheduler/47093081/122"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
