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
INSERT INTO source VALUES('worker:n2','70ad1d16',1,1798228290.8390014,8,396,'scheduler/850f7d46/162');
CREATE TABLE records (
	kind TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (kind, "key")
)
 WITHOUT ROWID

;
INSERT INTO records VALUES('machine','this','{"node":{"name":"n2","worker":"70ad1d16","state":"ready","cpus":1,"memory_bytes":2147483648,"disk_bytes":11258999068426240,"labels":{"arch":"x86_64","os":"linux","glibc":"2.36","conda":""},"taints":[],"address":"n2.example","gpus":[],"devices":[],"isolation":null,"ends_at":null},"boot":"00000000-0000-0000-0000-000000000000","spoiled":[]}');
INSERT INTO records VALUES('runtime-applied','scheduler/850f7d46','162');
INSERT INTO records VALUES('runtime-snapshot','at','1798228244.381361');
INSERT INTO records VALUES('shifts','a15-15','{"allocation":{"id":"a15","shape":"be42cdfa5248","node":"n2","worker":"70ad1d16","cpus":1,"memory_bytes":67108864,"gpus":[],"instances":[],"whole":null,"duration":null,"local":false},"boot":"00000000-0000-0000-0000-000000000000","jobs":{"15":["16",1,"scheduler/850f7d46/162",true,false,null,[],false]},"closing":false,"cut_short":false}');
CREATE TABLE outbox (
	last_number INTEGER NOT NULL, 
	at DOUBLE NOT NULL, 
	causes TEXT NOT NULL, 
	packets BLOB NOT NULL, 
	PRIMARY KEY (last_number)
);
INSERT INTO outbox VALUES(3,1798228244.381361,'{}',CAST('refab.events.core-restored.worker:n2.- 1 1 0 [{"specversion":"1.0","id":"worker:n2/70ad1d16/1","source":"worker:n2/70ad1d16","type":"core-restored","time":"2026-12-25T19:50:44.381361Z","data":{"core":"worker","configuration":{"settings":{"stop_grace":5.0,"queue_patience":0.5,"health_interval":30.0,"memory_cgroups":true}},"away":0.0,"parts":1}}]
refab.events.state-recorded.worker:n2.- 2 2 0 [{"specversion":"1.0","id":"worker:n2/70ad1d16/2","source":"worker:n2/70ad1d16","type":"state-recorded","time":"2026-12-25T19:50:44.381361Z","data":{"records":{}}}]
refab.events.step-recorded.worker:n2.- 3 3 0 [{"specversion":"1.0","id":"worker:n2/70ad1d16/3","source":"worker:n2/70ad1d16","type":"step-recorded","time":"2026-12-25T19:50:44.381361Z","data":{"settings":"7aead5442e8e","inputs":[{"id":"worker:n2/70ad1d16/3.restored","type":"restored","data":{}}],"outputs":null,"at":"2026-12-25T19:50:44.381361Z","raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(5,1798228244.756432,'{}',CAST('refab.events.node-reported.worker:n2.- 4 4 0 [{"specversion":"1.0","id":"worker:n2/70ad1d16/4","source":"worker:n2/70ad1d16","type":"node-reported","time":"2026-12-25T19:50:44.756432Z","cause":"worker:n2/70ad1d16/4.0","data":{"node":{"name":"n2","worker":"70ad1d16","state":"ready","cpus":1,"memory_bytes":2147483648,"disk_bytes":11258999068426240,"labels":{"arch":"x86_64","os":"linux","glibc":"2.36","conda":""},"taints":[],"address":"n2.example","gpus":[],"devices":[],"isolation":null,"ends_at":null}}}]
refab.events.step-recorded.worker:n2.- 5 5 0 [{"specversion":"1.0","id":"worker:n2/70ad1d16/5","source":"worker:n2/70ad1d16","type":"step-recorded","time":"2026-12-25T19:50:44.756432Z","data":{"settings":"7aead5442e8e","inputs":[{"id":"worker:n2/70ad1d16/4.0","type":"node-probed","data":{"node":{"name":"n2","worker":"70ad1d16","state":"ready","cpus":1,"memory_bytes":2147483648,"disk_bytes":11258999068426240,"labels":{"arch":"x86_64","os":"linux","glibc":"2.36","conda":""},"taints":[],"address":"n2.example","gpus":[],"devices":[],"isolation":null,"ends_at":null},"boot":"00000000-0000-0000-0000-000000000000"}}],"outputs":["worker:n2/70ad1d16/4","worker:n2/70ad1d16/4"],"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(6,1798228259.963001,'{"scheduler/850f7d46": 162}',CAST('refab.events.step-recorded.worker:n2.- 6 6 0 [{"specversion":"1.0","id":"worker:n2/70ad1d16/6","source":"worker:n2/70ad1d16","type":"step-recorded","time":"2026-12-25T19:50:59.963001Z","data":{"settings":"7aead5442e8e","inputs":["scheduler/850f7d46/162"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(8,1798228260.145643,'{}',CAST('refab.events.job-started.worker:n2.- 7 7 0 [{"specversion":"1.0","id":"worker:n2/70ad1d16/7","source":"worker:n2/70ad1d16","type":"job-started","time":"2026-12-25T19:51:00.145643Z","cause":"scheduler/850f7d46/162","data":{"job":"16","attempt":1,"ticket":15,"node":"n2","at":"2026-12-25T19:51:00.079369Z"}}]
refab.events.step-recorded.worker:n2.- 8 8 0 [{"specversion":"1.0","id":"worker:n2/70ad1d16/8","source":"worker:n2/70ad1d16","type":"step-recorded","time":"2026-12-25T19:51:00.145643Z","data":{"settings":"7aead5442e8e","inputs":[{"id":"worker:n2/70ad1d16/7.0","type":"launcher-reported","data":{"shift":"a15-15","started":[[15,1798228260.0793693]],"exited":[],"suspended":[],"returned":[],"ended":false,"complete":true}}],"outputs":["worker:n2/70ad1d16/7","worker:n2/70ad1d16/7"],"at":null,"raised":null}}]' AS BLOB));
