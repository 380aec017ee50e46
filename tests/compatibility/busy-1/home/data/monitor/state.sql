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
INSERT INTO source VALUES('monitor','d5b2bcd2',1,1798228289.8890166,73,73,'worker:n1/2774a18e/249');
CREATE TABLE records (
	kind TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	body TEXT NOT NULL, 
	PRIMARY KEY (kind, "key")
)
 WITHOUT ROWID

;
INSERT INTO records VALUES('running','10/1','{"job":"10","attempt":1,"peak":761856,"usage":{"method":"cgroup v1","peak_at":"2026-12-25T19:51:12.368786Z","peak_is_lower_bound":false,"resident_bytes":331776,"virtual_bytes":5214208,"file_cache_bytes":12288,"cpu_seconds":0.1,"overused":[]},"heard_at":1798228280.684507,"slot":72,"most_in_slot":749364}');
INSERT INTO records VALUES('running','15/1','{"job":"15","attempt":1,"peak":737280,"usage":{"method":"cgroup v1","peak_at":"2026-12-25T19:50:59.999834Z","peak_is_lower_bound":false,"resident_bytes":229376,"virtual_bytes":2654208,"file_cache_bytes":8192,"cpu_seconds":0.53,"overused":["cpu"]},"heard_at":1798228280.684507,"slot":71,"most_in_slot":491316}');
INSERT INTO records VALUES('running','16/1','{"job":"16","attempt":1,"peak":745472,"usage":{"method":"cgroup v1","peak_at":"2026-12-25T19:51:06.351954Z","peak_is_lower_bound":false,"resident_bytes":319488,"virtual_bytes":5214208,"file_cache_bytes":8192,"cpu_seconds":0.08,"overused":[]},"heard_at":1798228280.659286,"slot":70,"most_in_slot":745472}');
INSERT INTO records VALUES('running','17/1','{"job":"17","attempt":1,"peak":757760,"usage":{"method":"cgroup v1","peak_at":"2026-12-25T19:51:13.595142Z","peak_is_lower_bound":false,"resident_bytes":335872,"virtual_bytes":5214208,"file_cache_bytes":8192,"cpu_seconds":0.04,"overused":[]},"heard_at":1798228284.649769,"slot":59,"most_in_slot":745472}');
INSERT INTO records VALUES('running','20/1','{"job":"20","attempt":1,"peak":761856,"usage":{"method":"cgroup v1","peak_at":"2026-12-25T19:51:18.352576Z","peak_is_lower_bound":false,"resident_bytes":335872,"virtual_bytes":5214208,"file_cache_bytes":8192,"cpu_seconds":0.04,"overused":[]},"heard_at":1798228284.65304,"slot":53,"most_in_slot":589824}');
INSERT INTO records VALUES('running','3/1','{"job":"3","attempt":1,"peak":806912,"usage":{"method":"cgroup v1","peak_at":"2026-12-25T19:50:55.346818Z","peak_is_lower_bound":false,"resident_bytes":348160,"virtual_bytes":5214208,"file_cache_bytes":12288,"cpu_seconds":0.11,"overused":[]},"heard_at":1798228280.684507,"slot":77,"most_in_slot":606208}');
INSERT INTO records VALUES('running','4/1','{"job":"4","attempt":1,"peak":741376,"usage":{"method":"cgroup v1","peak_at":"2026-12-25T19:50:58.345679Z","peak_is_lower_bound":false,"resident_bytes":319488,"virtual_bytes":5214208,"file_cache_bytes":12288,"cpu_seconds":0.12,"overused":[]},"heard_at":1798228280.684507,"slot":77,"most_in_slot":577536}');
INSERT INTO records VALUES('running','5/1','{"job":"5","attempt":1,"peak":835584,"usage":{"method":"cgroup v1","peak_at":"2026-12-25T19:50:54.595525Z","peak_is_lower_bound":false,"resident_bytes":327680,"virtual_bytes":5214208,"file_cache_bytes":4096,"cpu_seconds":0.12,"overused":[]},"heard_at":1798228280.684507,"slot":76,"most_in_slot":688128}');
INSERT INTO records VALUES('running','6.1/1','{"job":"6.1","attempt":1,"peak":753664,"usage":{"method":"cgroup v1","peak_at":"2026-12-25T19:51:02.347651Z","peak_is_lower_bound":false,"resident_bytes":335872,"virtual_bytes":5214208,"file_cache_bytes":8192,"cpu_seconds":0.12,"overused":[]},"heard_at":1798228280.684507,"slot":75,"most_in_slot":593920}');
INSERT INTO records VALUES('running','6.2/1','{"job":"6.2","attempt":1,"peak":757760,"usage":{"method":"cgroup v1","peak_at":"2026-12-25T19:51:12.354320Z","peak_is_lower_bound":false,"resident_bytes":335872,"virtual_bytes":5214208,"file_cache_bytes":12288,"cpu_seconds":0.1,"overused":[]},"heard_at":1798228280.684507,"slot":75,"most_in_slot":593920}');
INSERT INTO records VALUES('running','7.0/1','{"job":"7.0","attempt":1,"peak":765952,"usage":{"method":"cgroup v1","peak_at":"2026-12-25T19:51:20.356651Z","peak_is_lower_bound":false,"resident_bytes":339968,"virtual_bytes":5214208,"file_cache_bytes":12288,"cpu_seconds":0.1,"overused":[]},"heard_at":1798228280.684507,"slot":75,"most_in_slot":765952}');
INSERT INTO records VALUES('running','7.1/1','{"job":"7.1","attempt":1,"peak":761856,"usage":{"method":"cgroup v1","peak_at":"2026-12-25T19:51:12.353424Z","peak_is_lower_bound":false,"resident_bytes":344064,"virtual_bytes":5214208,"file_cache_bytes":8192,"cpu_seconds":0.1,"overused":[]},"heard_at":1798228280.684507,"slot":75,"most_in_slot":610304}');
INSERT INTO records VALUES('running','8/1','{"job":"8","attempt":1,"peak":757760,"usage":{"method":"cgroup v1","peak_at":"2026-12-25T19:51:20.352730Z","peak_is_lower_bound":false,"resident_bytes":339968,"virtual_bytes":5214208,"file_cache_bytes":8192,"cpu_seconds":0.11,"overused":[]},"heard_at":1798228280.684507,"slot":74,"most_in_slot":757760}');
INSERT INTO records VALUES('running','9/1','{"job":"9","attempt":1,"peak":843776,"usage":{"method":"cgroup v1","peak_at":"2026-12-25T19:50:57.848302Z","peak_is_lower_bound":false,"resident_bytes":339968,"virtual_bytes":5214208,"file_cache_bytes":12288,"cpu_seconds":0.09,"overused":[]},"heard_at":1798228280.684507,"slot":73,"most_in_slot":761856}');
INSERT INTO records VALUES('runtime-applied','worker:n1/2774a18e','249');
INSERT INTO records VALUES('runtime-applied','worker:n2/5328aa2e','18');
INSERT INTO records VALUES('runtime-applied','worker:site-97e141-1.0/7553fd6d','20');
INSERT INTO records VALUES('runtime-snapshot','at','1798228241.03348');
CREATE TABLE outbox (
	last_number INTEGER NOT NULL, 
	at DOUBLE NOT NULL, 
	causes TEXT NOT NULL, 
	packets BLOB NOT NULL, 
	PRIMARY KEY (last_number)
);
INSERT INTO outbox VALUES(3,1798228241.03348,'{}',CAST('refab.events.core-restored.monitor.- 1 1 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/1","source":"monitor/d5b2bcd2","type":"core-restored","time":"2026-12-25T19:50:41.033480Z","data":{"core":"monitor","configuration":{"settings":{"usage_retention":2592000.0,"discard_grace":30.0}},"away":0.0,"parts":1}}]
refab.events.state-recorded.monitor.- 2 2 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/2","source":"monitor/d5b2bcd2","type":"state-recorded","time":"2026-12-25T19:50:41.033480Z","data":{"records":{}}}]
refab.events.step-recorded.monitor.- 3 3 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/3","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:41.033480Z","data":{"settings":"99594211116f","inputs":[{"id":"monitor/d5b2bcd2/3.restored","type":"restored","data":{}}],"outputs":null,"at":"2026-12-25T19:50:41.033480Z","raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(4,1798228252.302727,'{}',CAST('refab.events.step-recorded.monitor.- 4 4 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/4","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:52.302727Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/1","worker:n1/2774a18e/2"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(5,1798228252.80392,'{}',CAST('refab.events.step-recorded.monitor.- 5 5 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/5","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:52.803920Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/3"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(6,1798228253.097903,'{}',CAST('refab.events.step-recorded.monitor.- 6 6 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/6","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:53.097903Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/4","worker:n1/2774a18e/5","worker:n1/2774a18e/6","worker:n1/2774a18e/7","worker:n1/2774a18e/8","worker:n1/2774a18e/9"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(7,1798228253.401918,'{}',CAST('refab.events.step-recorded.monitor.- 7 7 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/7","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:53.401918Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/10","worker:n1/2774a18e/11","worker:n1/2774a18e/12","worker:n1/2774a18e/13","worker:n1/2774a18e/14","worker:n1/2774a18e/15","worker:n1/2774a18e/16","worker:n1/2774a18e/17"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(8,1798228253.783816,'{}',CAST('refab.events.step-recorded.monitor.- 8 8 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/8","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:53.783816Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/18","worker:n1/2774a18e/19","worker:n1/2774a18e/20"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(9,1798228254.141212,'{}',CAST('refab.events.step-recorded.monitor.- 9 9 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/9","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:54.141212Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/21","worker:n1/2774a18e/22","worker:n1/2774a18e/23","worker:n1/2774a18e/24","worker:n1/2774a18e/25","worker:n1/2774a18e/26","worker:n1/2774a18e/27","worker:n1/2774a18e/28"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(10,1798228254.521904,'{}',CAST('refab.events.step-recorded.monitor.- 10 10 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/10","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:54.521904Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/29","worker:n1/2774a18e/30","worker:n1/2774a18e/31","worker:n1/2774a18e/32"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(11,1798228254.892436,'{}',CAST('refab.events.step-recorded.monitor.- 11 11 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/11","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:54.892436Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/33","worker:n1/2774a18e/34","worker:n1/2774a18e/35","worker:n1/2774a18e/36","worker:n1/2774a18e/37","worker:n1/2774a18e/38"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(12,1798228255.152486,'{}',CAST('refab.events.step-recorded.monitor.- 12 12 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/12","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:55.152486Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/39","worker:n1/2774a18e/40","worker:n1/2774a18e/41","worker:n1/2774a18e/42","worker:n1/2774a18e/43","worker:n1/2774a18e/44","worker:n1/2774a18e/45","worker:n1/2774a18e/46","worker:n1/2774a18e/47","worker:n1/2774a18e/48"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(13,1798228255.533626,'{}',CAST('refab.events.step-recorded.monitor.- 13 13 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/13","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:55.533626Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/49","worker:n1/2774a18e/50","worker:n1/2774a18e/51","worker:n1/2774a18e/52","worker:n1/2774a18e/53","worker:n1/2774a18e/54","worker:n1/2774a18e/55","worker:n1/2774a18e/56","worker:n1/2774a18e/57","worker:n1/2774a18e/58","worker:n1/2774a18e/59"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(14,1798228255.855103,'{}',CAST('refab.events.step-recorded.monitor.- 14 14 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/14","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:55.855103Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/60","worker:n1/2774a18e/61","worker:n1/2774a18e/62","worker:n1/2774a18e/63","worker:n1/2774a18e/64","worker:n1/2774a18e/65","worker:n1/2774a18e/66","worker:n1/2774a18e/67","worker:n1/2774a18e/68"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(15,1798228256.162938,'{}',CAST('refab.events.step-recorded.monitor.- 15 15 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/15","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:56.162938Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/69","worker:n1/2774a18e/70","worker:n1/2774a18e/71","worker:n1/2774a18e/72","worker:n1/2774a18e/73","worker:n1/2774a18e/74","worker:n1/2774a18e/75","worker:n1/2774a18e/76"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(16,1798228256.482482,'{}',CAST('refab.events.step-recorded.monitor.- 16 16 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/16","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:56.482482Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/77","worker:n1/2774a18e/78","worker:n1/2774a18e/79","worker:n1/2774a18e/80","worker:n1/2774a18e/81","worker:n1/2774a18e/82","worker:n1/2774a18e/83","worker:n1/2774a18e/84","worker:n1/2774a18e/85","worker:n1/2774a18e/86","worker:n1/2774a18e/87","worker:n1/2774a18e/88"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(17,1798228256.778762,'{}',CAST('refab.events.step-recorded.monitor.- 17 17 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/17","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:56.778762Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/89","worker:n1/2774a18e/90","worker:n1/2774a18e/91"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(18,1798228257.062636,'{}',CAST('refab.events.step-recorded.monitor.- 18 18 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/18","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:57.062636Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/92","worker:n1/2774a18e/93","worker:n1/2774a18e/94","worker:n1/2774a18e/95","worker:n1/2774a18e/96","worker:n1/2774a18e/97"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(19,1798228257.404851,'{}',CAST('refab.events.step-recorded.monitor.- 19 19 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/19","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:57.404851Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/98","worker:n1/2774a18e/99","worker:n1/2774a18e/100","worker:n1/2774a18e/101","worker:n1/2774a18e/102","worker:n1/2774a18e/103","worker:n1/2774a18e/104","worker:n1/2774a18e/105","worker:n1/2774a18e/106"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(20,1798228257.738239,'{}',CAST('refab.events.step-recorded.monitor.- 20 20 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/20","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:57.738239Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/107","worker:n1/2774a18e/108","worker:n1/2774a18e/109","worker:n1/2774a18e/110"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(21,1798228258.037511,'{}',CAST('refab.events.step-recorded.monitor.- 21 21 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/21","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:58.037511Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/111","worker:n1/2774a18e/112","worker:n1/2774a18e/113","worker:n1/2774a18e/114","worker:n1/2774a18e/115"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(22,1798228258.41085,'{}',CAST('refab.events.step-recorded.monitor.- 22 22 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/22","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:58.410850Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/116","worker:n1/2774a18e/117","worker:n1/2774a18e/118","worker:n1/2774a18e/119","worker:n1/2774a18e/120","worker:n1/2774a18e/121","worker:n1/2774a18e/122","worker:n1/2774a18e/123","worker:n1/2774a18e/124"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(23,1798228258.664908,'{}',CAST('refab.events.step-recorded.monitor.- 23 23 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/23","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:58.664908Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/125","worker:n1/2774a18e/126","worker:n1/2774a18e/127"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(24,1798228258.972855,'{}',CAST('refab.events.step-recorded.monitor.- 24 24 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/24","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:58.972855Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/128","worker:n1/2774a18e/129","worker:n1/2774a18e/130","worker:n1/2774a18e/131","worker:n1/2774a18e/132"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(25,1798228259.284592,'{}',CAST('refab.events.step-recorded.monitor.- 25 25 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/25","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:59.284592Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/133","worker:n1/2774a18e/134"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(26,1798228259.65744,'{}',CAST('refab.events.step-recorded.monitor.- 26 26 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/26","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:59.657440Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/135","worker:n1/2774a18e/136","worker:n1/2774a18e/137","worker:n1/2774a18e/138","worker:n1/2774a18e/139","worker:n1/2774a18e/140","worker:n1/2774a18e/141","worker:n1/2774a18e/142"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(27,1798228259.956407,'{}',CAST('refab.events.step-recorded.monitor.- 27 27 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/27","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:50:59.956407Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/143","worker:n1/2774a18e/144","worker:n1/2774a18e/145","worker:n1/2774a18e/146","worker:n1/2774a18e/147","worker:n1/2774a18e/148","worker:n1/2774a18e/149"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(28,1798228260.308296,'{}',CAST('refab.events.step-recorded.monitor.- 28 28 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/28","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:00.308296Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/150","worker:n1/2774a18e/151"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(29,1798228260.489331,'{}',CAST('refab.events.step-recorded.monitor.- 29 29 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/29","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:00.489331Z","data":{"settings":"99594211116f","inputs":["worker:n2/5328aa2e/1","worker:n2/5328aa2e/2","worker:n2/5328aa2e/3","worker:n2/5328aa2e/4"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(30,1798228260.656989,'{}',CAST('refab.events.step-recorded.monitor.- 30 30 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/30","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:00.656989Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/152","worker:n1/2774a18e/153","worker:n1/2774a18e/154","worker:n1/2774a18e/155","worker:n1/2774a18e/156","worker:n1/2774a18e/157","worker:n1/2774a18e/158","worker:n1/2774a18e/159","worker:n1/2774a18e/160","worker:n1/2774a18e/161","worker:n1/2774a18e/162"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(31,1798228260.776569,'{}',CAST('refab.events.step-recorded.monitor.- 31 31 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/31","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:00.776569Z","data":{"settings":"99594211116f","inputs":["worker:n2/5328aa2e/5","worker:n2/5328aa2e/6"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(32,1798228260.924313,'{}',CAST('refab.events.step-recorded.monitor.- 32 32 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/32","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:00.924313Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/163","worker:n1/2774a18e/164","worker:n1/2774a18e/165"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(33,1798228261.149882,'{}',CAST('refab.events.step-recorded.monitor.- 33 33 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/33","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:01.149882Z","data":{"settings":"99594211116f","inputs":["worker:n2/5328aa2e/7","worker:n2/5328aa2e/8"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(34,1798228261.659063,'{}',CAST('refab.events.step-recorded.monitor.- 34 34 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/34","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:01.659063Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/166","worker:n1/2774a18e/167","worker:n1/2774a18e/168","worker:n2/5328aa2e/9"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(35,1798228262.156222,'{}',CAST('refab.events.step-recorded.monitor.- 35 35 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/35","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:02.156222Z","data":{"settings":"99594211116f","inputs":["worker:n2/5328aa2e/10"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(36,1798228262.170035,'{}',CAST('refab.events.step-recorded.monitor.- 36 36 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/36","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:02.170035Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/169"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(37,1798228262.658412,'{}',CAST('refab.events.step-recorded.monitor.- 37 37 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/37","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:02.658412Z","data":{"settings":"99594211116f","inputs":["worker:n2/5328aa2e/11","worker:n1/2774a18e/170","worker:n1/2774a18e/171","worker:n1/2774a18e/172","worker:n1/2774a18e/173","worker:n1/2774a18e/174","worker:n1/2774a18e/175","worker:n1/2774a18e/176","worker:n1/2774a18e/177","worker:n1/2774a18e/178","worker:n1/2774a18e/179","worker:n1/2774a18e/180"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(38,1798228263.648895,'{}',CAST('refab.events.step-recorded.monitor.- 38 38 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/38","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:03.648895Z","data":{"settings":"99594211116f","inputs":["worker:n2/5328aa2e/12"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(39,1798228263.656607,'{}',CAST('refab.events.step-recorded.monitor.- 39 39 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/39","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:03.656607Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/181","worker:n1/2774a18e/182"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(40,1798228264.643983,'{}',CAST('refab.events.step-recorded.monitor.- 40 40 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/40","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:04.643983Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/183","worker:n1/2774a18e/184","worker:n1/2774a18e/185","worker:n1/2774a18e/186","worker:n1/2774a18e/187","worker:n1/2774a18e/188","worker:n1/2774a18e/189","worker:n1/2774a18e/190","worker:n1/2774a18e/191","worker:n1/2774a18e/192","worker:n1/2774a18e/193"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(41,1798228264.66099,'{}',CAST('refab.events.step-recorded.monitor.- 41 41 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/41","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:04.660990Z","data":{"settings":"99594211116f","inputs":["worker:n2/5328aa2e/13"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(42,1798228266.660666,'{}',CAST('refab.events.step-recorded.monitor.- 42 42 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/42","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:06.660666Z","data":{"settings":"99594211116f","inputs":["worker:n2/5328aa2e/14"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(43,1798228266.670743,'{}',CAST('refab.events.step-recorded.monitor.- 43 43 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/43","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:06.670743Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/194","worker:n1/2774a18e/195","worker:n1/2774a18e/196"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(44,1798228268.65747,'{}',CAST('refab.events.step-recorded.monitor.- 44 44 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/44","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:08.657470Z","data":{"settings":"99594211116f","inputs":["worker:n2/5328aa2e/15"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(45,1798228268.676618,'{}',CAST('refab.events.step-recorded.monitor.- 45 45 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/45","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:08.676618Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/197","worker:n1/2774a18e/198","worker:n1/2774a18e/199","worker:n1/2774a18e/200","worker:n1/2774a18e/201","worker:n1/2774a18e/202","worker:n1/2774a18e/203","worker:n1/2774a18e/204","worker:n1/2774a18e/205","worker:n1/2774a18e/206","worker:n1/2774a18e/207"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(46,1798228272.656183,'{}',CAST('refab.events.step-recorded.monitor.- 46 46 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/46","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:12.656183Z","data":{"settings":"99594211116f","inputs":["worker:n2/5328aa2e/16"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(47,1798228272.662189,'{}',CAST('refab.events.step-recorded.monitor.- 47 47 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/47","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:12.662189Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/208","worker:n1/2774a18e/209","worker:n1/2774a18e/210","worker:n1/2774a18e/211","worker:n1/2774a18e/212","worker:n1/2774a18e/213","worker:n1/2774a18e/214","worker:n1/2774a18e/215","worker:n1/2774a18e/216","worker:n1/2774a18e/217","worker:n1/2774a18e/218"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(48,1798228272.808254,'{}',CAST('refab.events.step-recorded.monitor.- 48 48 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/48","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:12.808254Z","data":{"settings":"99594211116f","inputs":["worker:site-97e141-1.0/7553fd6d/1","worker:site-97e141-1.0/7553fd6d/2","worker:site-97e141-1.0/7553fd6d/3","worker:site-97e141-1.0/7553fd6d/4","worker:site-97e141-1.0/7553fd6d/5"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(49,1798228273.156259,'{}',CAST('refab.events.step-recorded.monitor.- 49 49 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/49","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:13.156259Z","data":{"settings":"99594211116f","inputs":["worker:site-97e141-1.0/7553fd6d/6","worker:site-97e141-1.0/7553fd6d/7","worker:site-97e141-1.0/7553fd6d/8"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(50,1798228273.659538,'{}',CAST('refab.events.step-recorded.monitor.- 50 50 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/50","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:13.659538Z","data":{"settings":"99594211116f","inputs":["worker:site-97e141-1.0/7553fd6d/9","worker:site-97e141-1.0/7553fd6d/10"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(51,1798228274.151878,'{}',CAST('refab.events.step-recorded.monitor.- 51 51 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/51","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:14.151878Z","data":{"settings":"99594211116f","inputs":["worker:site-97e141-1.0/7553fd6d/11"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(52,1798228274.64869,'{}',CAST('refab.events.step-recorded.monitor.- 52 52 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/52","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:14.648690Z","data":{"settings":"99594211116f","inputs":["worker:site-97e141-1.0/7553fd6d/12"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(53,1798228275.096851,'{}',CAST('refab.events.step-recorded.monitor.- 53 53 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/53","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:15.096851Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/219"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(54,1798228275.169279,'{}',CAST('refab.events.step-recorded.monitor.- 54 54 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/54","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:15.169279Z","data":{"settings":"99594211116f","inputs":["worker:site-97e141-1.0/7553fd6d/13"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(55,1798228275.468473,'{}',CAST('refab.events.step-recorded.monitor.- 55 55 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/55","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:15.468473Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/220","worker:n1/2774a18e/221","worker:n1/2774a18e/222","worker:n1/2774a18e/223"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(56,1798228275.649162,'{}',CAST('refab.events.step-recorded.monitor.- 56 56 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/56","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:15.649162Z","data":{"settings":"99594211116f","inputs":["worker:site-97e141-1.0/7553fd6d/14"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(57,1798228275.797767,'{}',CAST('refab.events.step-recorded.monitor.- 57 57 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/57","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:15.797767Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/224","worker:n1/2774a18e/225"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(58,1798228276.172018,'{}',CAST('refab.events.step-recorded.monitor.- 58 58 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/58","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:16.172018Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/226","worker:n1/2774a18e/227"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(59,1798228276.651841,'{}',CAST('refab.events.step-recorded.monitor.- 59 59 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/59","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:16.651841Z","data":{"settings":"99594211116f","inputs":["worker:site-97e141-1.0/7553fd6d/15","worker:n1/2774a18e/228","worker:n1/2774a18e/229","worker:n1/2774a18e/230","worker:n1/2774a18e/231"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(60,1798228276.673782,'{}',CAST('refab.events.step-recorded.monitor.- 60 60 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/60","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:16.673782Z","data":{"settings":"99594211116f","inputs":["worker:n2/5328aa2e/17"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(61,1798228277.164032,'{}',CAST('refab.events.step-recorded.monitor.- 61 61 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/61","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:17.164032Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/232"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(62,1798228277.651088,'{}',CAST('refab.events.step-recorded.monitor.- 62 62 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/62","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:17.651088Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/233"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(63,1798228277.66571,'{}',CAST('refab.events.step-recorded.monitor.- 63 63 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/63","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:17.665710Z","data":{"settings":"99594211116f","inputs":["worker:site-97e141-1.0/7553fd6d/16"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(64,1798228278.654431,'{}',CAST('refab.events.step-recorded.monitor.- 64 64 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/64","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:18.654431Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/234"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(65,1798228278.668584,'{}',CAST('refab.events.step-recorded.monitor.- 65 65 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/65","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:18.668584Z","data":{"settings":"99594211116f","inputs":["worker:site-97e141-1.0/7553fd6d/17"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(66,1798228279.646062,'{}',CAST('refab.events.step-recorded.monitor.- 66 66 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/66","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:19.646062Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/235"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(67,1798228280.652316,'{}',CAST('refab.events.step-recorded.monitor.- 67 67 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/67","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:20.652316Z","data":{"settings":"99594211116f","inputs":["worker:site-97e141-1.0/7553fd6d/18"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(68,1798228280.659286,'{}',CAST('refab.events.step-recorded.monitor.- 68 68 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/68","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:20.659286Z","data":{"settings":"99594211116f","inputs":["worker:n2/5328aa2e/18"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(69,1798228280.684507,'{}',CAST('refab.events.step-recorded.monitor.- 69 69 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/69","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:20.684507Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/236","worker:n1/2774a18e/237","worker:n1/2774a18e/238","worker:n1/2774a18e/239","worker:n1/2774a18e/240","worker:n1/2774a18e/241","worker:n1/2774a18e/242","worker:n1/2774a18e/243","worker:n1/2774a18e/244","worker:n1/2774a18e/245","worker:n1/2774a18e/246","worker:n1/2774a18e/247"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(70,1798228282.645823,'{}',CAST('refab.events.step-recorded.monitor.- 70 70 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/70","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:22.645823Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/248"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(71,1798228282.660369,'{}',CAST('refab.events.step-recorded.monitor.- 71 71 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/71","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:22.660369Z","data":{"settings":"99594211116f","inputs":["worker:site-97e141-1.0/7553fd6d/19"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(72,1798228284.649769,'{}',CAST('refab.events.step-recorded.monitor.- 72 72 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/72","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:24.649769Z","data":{"settings":"99594211116f","inputs":["worker:site-97e141-1.0/7553fd6d/20"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
INSERT INTO outbox VALUES(73,1798228284.65304,'{}',CAST('refab.events.step-recorded.monitor.- 73 73 0 [{"specversion":"1.0","id":"monitor/d5b2bcd2/73","source":"monitor/d5b2bcd2","type":"step-recorded","time":"2026-12-25T19:51:24.653040Z","data":{"settings":"99594211116f","inputs":["worker:n1/2774a18e/249"],"outputs":null,"at":null,"raised":null}}]' AS BLOB));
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
INSERT INTO peaks VALUES('1',1,1798228252.302727,262144,0.11724137931034481,NULL,'steward/finished');
INSERT INTO peaks VALUES('19',1,1798228275.096851,262144,0.04573170731707317,NULL,'steward/first');
INSERT INTO peaks VALUES('2',1,1798228252.302727,262144,0.11042944785276074,'{"method":"cgroup v1","peak_at":"2026-12-25T19:50:52.231572Z","peak_is_lower_bound":false,"resident_bytes":0,"virtual_bytes":null,"file_cache_bytes":null,"cpu_seconds":0.0018,"overused":[]}',NULL);
INSERT INTO peaks VALUES('2',2,1798228252.80392,262144,0.13076923076923078,NULL,'steward/rescued');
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
INSERT INTO points VALUES('10',1,1,1798228258.605484,516096,0.0);
INSERT INTO points VALUES('10',1,2,1798228258.66707,512000,0.0);
INSERT INTO points VALUES('10',1,3,1798228258.721002,344064,0.0);
INSERT INTO points VALUES('10',1,4,1798228258.783584,581632,0.0);
INSERT INTO points VALUES('10',1,5,1798228258.84497,581632,0.0);
INSERT INTO points VALUES('10',1,7,1798228258.970652,741376,0.0);
INSERT INTO points VALUES('10',1,9,1798228259.0962,741376,0.0);
INSERT INTO points VALUES('10',1,13,1798228259.350071,753664,0.0);
INSERT INTO points VALUES('10',1,16,1798228259.595958,745472,0.0);
INSERT INTO points VALUES('10',1,19,1798228259.845654,749568,0.0);
INSERT INTO points VALUES('10',1,23,1798228260.351411,749568,0.0);
INSERT INTO points VALUES('10',1,27,1798228260.846221,749568,0.0);
INSERT INTO points VALUES('10',1,30,1798228261.350987,745472,0.01);
INSERT INTO points VALUES('10',1,36,1798228262.346866,753664,0.01);
INSERT INTO points VALUES('10',1,40,1798228263.348683,593920,0.01);
INSERT INTO points VALUES('10',1,44,1798228264.34806,589824,0.02);
INSERT INTO points VALUES('10',1,50,1798228266.348926,593920,0.03);
INSERT INTO points VALUES('10',1,54,1798228268.356996,585728,0.03);
INSERT INTO points VALUES('10',1,62,1798228272.368838,761856,0.05);
INSERT INTO points VALUES('10',1,67,1798228276.348992,753664,0.08);
INSERT INTO points VALUES('10',1,72,1798228280.348791,749364,0.1);
INSERT INTO points VALUES('15',1,2,1798228259.625083,364544,0.0);
INSERT INTO points VALUES('15',1,3,1798228259.675303,364544,0.02);
INSERT INTO points VALUES('15',1,4,1798228259.736504,364544,0.02);
INSERT INTO points VALUES('15',1,5,1798228259.782659,364544,0.03);
INSERT INTO points VALUES('15',1,6,1798228259.84656,479232,0.05);
INSERT INTO points VALUES('15',1,8,1798228259.999878,737280,0.07);
INSERT INTO points VALUES('15',1,10,1798228260.097445,737280,0.09);
INSERT INTO points VALUES('15',1,13,1798228260.361509,733184,0.16);
INSERT INTO points VALUES('15',1,16,1798228260.605741,487424,0.21);
INSERT INTO points VALUES('15',1,19,1798228260.860661,487424,0.25);
INSERT INTO points VALUES('15',1,23,1798228261.346927,487424,0.36);
INSERT INTO points VALUES('15',1,27,1798228261.860412,487424,0.44);
INSERT INTO points VALUES('15',1,30,1798228262.345379,483124,0.53);
INSERT INTO points VALUES('15',1,36,1798228263.348491,487424,0.53);
INSERT INTO points VALUES('15',1,40,1798228264.347414,487424,0.53);
INSERT INTO points VALUES('15',1,47,1798228266.346836,487424,0.53);
INSERT INTO points VALUES('15',1,52,1798228268.353954,487424,0.53);
INSERT INTO points VALUES('15',1,60,1798228272.348398,487424,0.53);
INSERT INTO points VALUES('15',1,66,1798228276.348511,491520,0.53);
INSERT INTO points VALUES('15',1,71,1798228280.35353,491316,0.53);
INSERT INTO points VALUES('16',1,1,1798228260.160425,544768,0.0);
INSERT INTO points VALUES('16',1,3,1798228260.22043,548864,0.0);
INSERT INTO points VALUES('16',1,4,1798228260.282585,548864,0.0);
INSERT INTO points VALUES('16',1,5,1798228260.345972,548864,0.0);
INSERT INTO points VALUES('16',1,7,1798228260.470939,565248,0.0);
INSERT INTO points VALUES('16',1,9,1798228260.600685,573440,0.0);
INSERT INTO points VALUES('16',1,13,1798228260.852966,573440,0.0);
INSERT INTO points VALUES('16',1,16,1798228261.104659,741376,0.0);
INSERT INTO points VALUES('16',1,18,1798228261.348276,716800,0.0);
INSERT INTO points VALUES('16',1,23,1798228261.853416,548864,0.0);
INSERT INTO points VALUES('16',1,27,1798228262.351403,565044,0.0);
INSERT INTO points VALUES('16',1,33,1798228263.352694,729088,0.01);
INSERT INTO points VALUES('16',1,38,1798228264.357395,573440,0.01);
INSERT INTO points VALUES('16',1,45,1798228266.351993,745472,0.01);
INSERT INTO points VALUES('16',1,51,1798228268.352792,585728,0.02);
INSERT INTO points VALUES('16',1,59,1798228272.360761,577536,0.05);
INSERT INTO points VALUES('16',1,65,1798228276.355463,733184,0.06);
INSERT INTO points VALUES('16',1,70,1798228280.362214,745472,0.08);
INSERT INTO points VALUES('17',1,0,1798228272.47333,671744,0.0);
INSERT INTO points VALUES('17',1,2,1798228272.534651,569344,0.0);
INSERT INTO points VALUES('17',1,3,1798228272.600596,352256,0.0);
INSERT INTO points VALUES('17',1,4,1798228272.658234,348160,0.0);
INSERT INTO points VALUES('17',1,5,1798228272.724561,585728,0.0);
INSERT INTO points VALUES('17',1,7,1798228272.849144,581632,0.0);
INSERT INTO points VALUES('17',1,9,1798228272.969911,479232,0.0);
INSERT INTO points VALUES('17',1,11,1798228273.101035,483328,0.0);
INSERT INTO points VALUES('17',1,14,1798228273.348693,589824,0.0);
INSERT INTO points VALUES('17',1,17,1798228273.595179,757760,0.0);
INSERT INTO points VALUES('17',1,20,1798228273.848618,757760,0.0);
INSERT INTO points VALUES('17',1,24,1798228274.344997,573440,0.0);
INSERT INTO points VALUES('17',1,28,1798228274.848986,581632,0.0);
INSERT INTO points VALUES('17',1,31,1798228275.346906,589824,0.01);
INSERT INTO points VALUES('17',1,36,1798228276.349838,585728,0.01);
INSERT INTO points VALUES('17',1,41,1798228277.356918,593920,0.01);
INSERT INTO points VALUES('17',1,44,1798228278.356616,602112,0.02);
INSERT INTO points VALUES('17',1,50,1798228280.347535,598016,0.03);
INSERT INTO points VALUES('17',1,55,1798228282.34625,745472,0.03);
INSERT INTO points VALUES('17',1,59,1798228284.35087,745472,0.04);
INSERT INTO points VALUES('20',1,1,1798228275.16045,757760,0.0);
INSERT INTO points VALUES('20',1,3,1798228275.220792,757760,0.0);
INSERT INTO points VALUES('20',1,4,1798228275.283045,757760,0.0);
INSERT INTO points VALUES('20',1,5,1798228275.34612,577536,0.0);
INSERT INTO points VALUES('20',1,7,1798228275.476896,581632,0.0);
INSERT INTO points VALUES('20',1,9,1798228275.603175,581632,0.0);
INSERT INTO points VALUES('20',1,13,1798228275.851081,581632,0.0);
INSERT INTO points VALUES('20',1,16,1798228276.096691,569344,0.0);
INSERT INTO points VALUES('20',1,19,1798228276.354008,495616,0.0);
INSERT INTO points VALUES('20',1,23,1798228276.85263,593920,0.0);
INSERT INTO points VALUES('20',1,27,1798228277.346053,585728,0.0);
INSERT INTO points VALUES('20',1,33,1798228278.352608,761856,0.01);
INSERT INTO points VALUES('20',1,38,1798228279.34633,589824,0.01);
INSERT INTO points VALUES('20',1,42,1798228280.346283,753664,0.02);
INSERT INTO points VALUES('20',1,48,1798228282.34747,753664,0.03);
INSERT INTO points VALUES('20',1,53,1798228284.34982,589824,0.04);
INSERT INTO points VALUES('3',1,1,1798228252.783044,413696,0.0);
INSERT INTO points VALUES('3',1,2,1798228252.844944,413696,0.0);
INSERT INTO points VALUES('3',1,3,1798228252.908424,413696,0.0);
INSERT INTO points VALUES('3',1,4,1798228252.970492,413696,0.0);
INSERT INTO points VALUES('3',1,6,1798228253.039172,413696,0.0);
INSERT INTO points VALUES('3',1,7,1798228253.096681,577536,0.0);
INSERT INTO points VALUES('3',1,9,1798228253.22016,577536,0.0);
INSERT INTO points VALUES('3',1,11,1798228253.344922,589824,0.0);
INSERT INTO points VALUES('3',1,14,1798228253.596264,581632,0.0);
INSERT INTO points VALUES('3',1,17,1798228253.84496,647168,0.0);
INSERT INTO points VALUES('3',1,22,1798228254.348194,589824,0.0);
INSERT INTO points VALUES('3',1,26,1798228254.845056,753664,0.0);
INSERT INTO points VALUES('3',1,29,1798228255.346852,806912,0.01);
INSERT INTO points VALUES('3',1,35,1798228256.358592,765952,0.01);
INSERT INTO points VALUES('3',1,39,1798228257.349898,614400,0.01);
INSERT INTO points VALUES('3',1,43,1798228258.346707,667648,0.02);
INSERT INTO points VALUES('3',1,49,1798228260.349278,512000,0.03);
INSERT INTO points VALUES('3',1,54,1798228262.349961,606208,0.03);
INSERT INTO points VALUES('3',1,58,1798228264.347015,602112,0.04);
INSERT INTO points VALUES('3',1,64,1798228268.3611,606208,0.05);
INSERT INTO points VALUES('3',1,69,1798228272.354782,602112,0.08);
INSERT INTO points VALUES('3',1,77,1798228280.360703,606208,0.11);
INSERT INTO points VALUES('4',1,1,1798228253.046675,540672,0.0);
INSERT INTO points VALUES('4',1,2,1798228253.106386,540672,0.0);
INSERT INTO points VALUES('4',1,3,1798228253.157848,540672,0.0);
INSERT INTO points VALUES('4',1,4,1798228253.221166,540672,0.0);
INSERT INTO points VALUES('4',1,5,1798228253.284628,540672,0.0);
INSERT INTO points VALUES('4',1,6,1798228253.34867,696320,0.0);
INSERT INTO points VALUES('4',1,9,1798228253.475945,696320,0.0);
INSERT INTO points VALUES('4',1,10,1798228253.595062,434176,0.0);
INSERT INTO points VALUES('4',1,14,1798228253.845962,598016,0.0);
INSERT INTO points VALUES('4',1,17,1798228254.09557,643072,0.0);
INSERT INTO points VALUES('4',1,19,1798228254.34722,647168,0.0);
INSERT INTO points VALUES('4',1,24,1798228254.853978,716800,0.0);
INSERT INTO points VALUES('4',1,27,1798228255.356042,622592,0.01);
INSERT INTO points VALUES('4',1,33,1798228256.356544,565248,0.01);
INSERT INTO points VALUES('4',1,38,1798228257.345933,573440,0.01);
INSERT INTO points VALUES('4',1,42,1798228258.345711,741376,0.02);
INSERT INTO points VALUES('4',1,49,1798228260.353564,679936,0.02);
INSERT INTO points VALUES('4',1,53,1798228262.345859,733184,0.03);
INSERT INTO points VALUES('4',1,58,1798228264.352262,573236,0.04);
INSERT INTO points VALUES('4',1,64,1798228268.35428,581632,0.06);
INSERT INTO points VALUES('4',1,69,1798228272.351575,581428,0.08);
INSERT INTO points VALUES('4',1,77,1798228280.361817,577536,0.12);
INSERT INTO points VALUES('5',1,1,1798228253.84909,528384,0.0);
INSERT INTO points VALUES('5',1,3,1798228253.912786,520192,0.0);
INSERT INTO points VALUES('5',1,4,1798228253.971329,520192,0.0);
INSERT INTO points VALUES('5',1,5,1798228254.0336,520192,0.0);
INSERT INTO points VALUES('5',1,6,1798228254.095048,520192,0.0);
INSERT INTO points VALUES('5',1,8,1798228254.227067,688128,0.0);
INSERT INTO points VALUES('5',1,10,1798228254.348908,679936,0.0);
INSERT INTO points VALUES('5',1,13,1798228254.59557,835584,0.0);
INSERT INTO points VALUES('5',1,16,1798228254.848575,835584,0.0);
INSERT INTO points VALUES('5',1,21,1798228255.355058,716800,0.0);
INSERT INTO points VALUES('5',1,25,1798228255.846064,716800,0.0);
INSERT INTO points VALUES('5',1,29,1798228256.349798,737280,0.01);
INSERT INTO points VALUES('5',1,35,1798228257.3479,741376,0.01);
INSERT INTO points VALUES('5',1,39,1798228258.352672,737280,0.01);
INSERT INTO points VALUES('5',1,46,1798228260.347136,745472,0.02);
INSERT INTO points VALUES('5',1,52,1798228262.347927,741376,0.03);
INSERT INTO points VALUES('5',1,56,1798228264.351166,655156,0.04);
INSERT INTO points VALUES('5',1,63,1798228268.359771,593920,0.06);
INSERT INTO points VALUES('5',1,68,1798228272.350585,688128,0.08);
INSERT INTO points VALUES('5',1,76,1798228280.362879,688128,0.12);
INSERT INTO points VALUES('6.1',1,1,1798228254.657987,524288,0.0);
INSERT INTO points VALUES('6.1',1,3,1798228254.722547,524288,0.0);
INSERT INTO points VALUES('6.1',1,4,1798228254.783058,524288,0.0);
INSERT INTO points VALUES('6.1',1,5,1798228254.84491,524288,0.0);
INSERT INTO points VALUES('6.1',1,7,1798228254.976653,524288,0.0);
INSERT INTO points VALUES('6.1',1,9,1798228255.10245,430080,0.0);
INSERT INTO points VALUES('6.1',1,13,1798228255.348836,593920,0.0);
INSERT INTO points VALUES('6.1',1,16,1798228255.59529,589824,0.0);
INSERT INTO points VALUES('6.1',1,18,1798228255.849638,647168,0.0);
INSERT INTO points VALUES('6.1',1,23,1798228256.353982,491520,0.0);
INSERT INTO points VALUES('6.1',1,27,1798228256.848945,561152,0.0);
INSERT INTO points VALUES('6.1',1,30,1798228257.350073,585728,0.01);
INSERT INTO points VALUES('6.1',1,36,1798228258.345714,737280,0.01);
INSERT INTO points VALUES('6.1',1,40,1798228259.346924,741376,0.01);
INSERT INTO points VALUES('6.1',1,44,1798228260.348606,749568,0.02);
INSERT INTO points VALUES('6.1',1,50,1798228262.347684,753664,0.02);
INSERT INTO points VALUES('6.1',1,54,1798228264.354549,749364,0.03);
INSERT INTO points VALUES('6.1',1,62,1798228268.348814,749568,0.05);
INSERT INTO points VALUES('6.1',1,67,1798228272.362305,749568,0.08);
INSERT INTO points VALUES('6.1',1,75,1798228280.360934,593920,0.12);
INSERT INTO points VALUES('6.2',1,2,1798228254.721492,520192,0.0);
INSERT INTO points VALUES('6.2',1,3,1798228254.784484,520192,0.0);
INSERT INTO points VALUES('6.2',1,4,1798228254.849602,520192,0.0);
INSERT INTO points VALUES('6.2',1,5,1798228254.908373,520192,0.0);
INSERT INTO points VALUES('6.2',1,6,1798228254.97268,516096,0.0);
INSERT INTO points VALUES('6.2',1,8,1798228255.101411,421888,0.0);
INSERT INTO points VALUES('6.2',1,10,1798228255.220316,430080,0.0);
INSERT INTO points VALUES('6.2',1,12,1798228255.345792,593920,0.0);
INSERT INTO points VALUES('6.2',1,15,1798228255.59668,630784,0.0);
INSERT INTO points VALUES('6.2',1,18,1798228255.848582,630784,0.0);
INSERT INTO points VALUES('6.2',1,23,1798228256.352687,647168,0.0);
INSERT INTO points VALUES('6.2',1,26,1798228256.847698,589824,0.0);
INSERT INTO points VALUES('6.2',1,30,1798228257.348744,581632,0.0);
INSERT INTO points VALUES('6.2',1,35,1798228258.348419,585728,0.01);
INSERT INTO points VALUES('6.2',1,40,1798228259.345893,585728,0.01);
INSERT INTO points VALUES('6.2',1,43,1798228260.347818,598016,0.02);
INSERT INTO points VALUES('6.2',1,49,1798228262.349781,585728,0.03);
INSERT INTO points VALUES('6.2',1,54,1798228264.348614,745268,0.03);
INSERT INTO points VALUES('6.2',1,62,1798228268.355128,749568,0.05);
INSERT INTO points VALUES('6.2',1,67,1798228272.35436,757760,0.07);
INSERT INTO points VALUES('6.2',1,75,1798228280.35268,593920,0.1);
INSERT INTO points VALUES('7.0',1,1,1798228255.408006,544768,0.0);
INSERT INTO points VALUES('7.0',1,2,1798228255.471034,544768,0.0);
INSERT INTO points VALUES('7.0',1,3,1798228255.535562,544768,0.0);
INSERT INTO points VALUES('7.0',1,5,1798228255.596612,544768,0.0);
INSERT INTO points VALUES('7.0',1,6,1798228255.660277,544768,0.0);
INSERT INTO points VALUES('7.0',1,7,1798228255.723934,700416,0.0);
INSERT INTO points VALUES('7.0',1,9,1798228255.847026,684032,0.0);
INSERT INTO points VALUES('7.0',1,11,1798228255.970192,684032,0.0);
INSERT INTO points VALUES('7.0',1,12,1798228256.095201,729088,0.0);
INSERT INTO points VALUES('7.0',1,15,1798228256.350839,724992,0.0);
INSERT INTO points VALUES('7.0',1,18,1798228256.596547,671744,0.0);
INSERT INTO points VALUES('7.0',1,21,1798228256.84848,532480,0.0);
INSERT INTO points VALUES('7.0',1,25,1798228257.35261,589824,0.0);
INSERT INTO points VALUES('7.0',1,28,1798228257.846471,585728,0.0);
INSERT INTO points VALUES('7.0',1,31,1798228258.347688,479232,0.0);
INSERT INTO points VALUES('7.0',1,37,1798228259.349047,761856,0.01);
INSERT INTO points VALUES('7.0',1,41,1798228260.352536,757760,0.01);
INSERT INTO points VALUES('7.0',1,47,1798228262.352543,757760,0.02);
INSERT INTO points VALUES('7.0',1,53,1798228264.345986,753460,0.03);
INSERT INTO points VALUES('7.0',1,60,1798228268.358312,696320,0.05);
INSERT INTO points VALUES('7.0',1,66,1798228272.348719,532276,0.07);
INSERT INTO points VALUES('7.0',1,75,1798228280.356691,765952,0.1);
INSERT INTO points VALUES('7.1',1,1,1798228255.345588,528384,0.0);
INSERT INTO points VALUES('7.1',1,3,1798228255.409274,581632,0.0);
INSERT INTO points VALUES('7.1',1,4,1798228255.472234,581632,0.0);
INSERT INTO points VALUES('7.1',1,5,1798228255.532689,581632,0.0);
INSERT INTO points VALUES('7.1',1,6,1798228255.595267,581632,0.0);
INSERT INTO points VALUES('7.1',1,8,1798228255.722722,577536,0.0);
INSERT INTO points VALUES('7.1',1,10,1798228255.844979,589824,0.0);
INSERT INTO points VALUES('7.1',1,13,1798228256.096621,589824,0.0);
INSERT INTO points VALUES('7.1',1,17,1798228256.357603,495616,0.0);
INSERT INTO points VALUES('7.1',1,21,1798228256.849428,585728,0.0);
INSERT INTO points VALUES('7.1',1,25,1798228257.348912,577536,0.0);
INSERT INTO points VALUES('7.1',1,32,1798228258.353712,593920,0.01);
INSERT INTO points VALUES('7.1',1,37,1798228259.351035,589824,0.01);
INSERT INTO points VALUES('7.1',1,41,1798228260.348259,585728,0.01);
INSERT INTO points VALUES('7.1',1,48,1798228262.35342,593920,0.02);
INSERT INTO points VALUES('7.1',1,53,1798228264.34909,753664,0.03);
INSERT INTO points VALUES('7.1',1,61,1798228268.355658,753664,0.05);
INSERT INTO points VALUES('7.1',1,66,1798228272.353462,761856,0.06);
INSERT INTO points VALUES('7.1',1,75,1798228280.35399,610304,0.1);
INSERT INTO points VALUES('8',1,1,1798228256.160906,524288,0.0);
INSERT INTO points VALUES('8',1,2,1798228256.220555,524288,0.0);
INSERT INTO points VALUES('8',1,3,1798228256.283554,524288,0.0);
INSERT INTO points VALUES('8',1,4,1798228256.348704,524288,0.0);
INSERT INTO points VALUES('8',1,6,1798228256.411944,585728,0.0);
INSERT INTO points VALUES('8',1,7,1798228256.475955,585728,0.0);
INSERT INTO points VALUES('8',1,9,1798228256.59751,483328,0.0);
INSERT INTO points VALUES('8',1,11,1798228256.726947,483328,0.0);
INSERT INTO points VALUES('8',1,12,1798228256.846175,483328,0.0);
INSERT INTO points VALUES('8',1,15,1798228257.09685,479232,0.0);
INSERT INTO points VALUES('8',1,18,1798228257.346877,479232,0.0);
INSERT INTO points VALUES('8',1,23,1798228257.845515,745472,0.0);
INSERT INTO points VALUES('8',1,27,1798228258.360618,745472,0.0);
INSERT INTO points VALUES('8',1,33,1798228259.348032,741376,0.01);
INSERT INTO points VALUES('8',1,38,1798228260.346034,737280,0.01);
INSERT INTO points VALUES('8',1,45,1798228262.348968,598016,0.02);
INSERT INTO points VALUES('8',1,51,1798228264.350135,593716,0.02);
INSERT INTO points VALUES('8',1,59,1798228268.352951,598016,0.04);
INSERT INTO points VALUES('8',1,65,1798228272.353804,598016,0.06);
INSERT INTO points VALUES('8',1,74,1798228280.352773,757760,0.11);
INSERT INTO points VALUES('9',1,0,1798228257.47054,520192,0.0);
INSERT INTO points VALUES('9',1,2,1798228257.536868,520192,0.0);
INSERT INTO points VALUES('9',1,3,1798228257.596813,528384,0.0);
INSERT INTO points VALUES('9',1,4,1798228257.659477,585728,0.0);
INSERT INTO points VALUES('9',1,5,1798228257.724901,585728,0.0);
INSERT INTO points VALUES('9',1,7,1798228257.848356,843776,0.0);
INSERT INTO points VALUES('9',1,9,1798228257.972612,589824,0.0);
INSERT INTO points VALUES('9',1,11,1798228258.094931,753664,0.0);
INSERT INTO points VALUES('9',1,14,1798228258.347084,753664,0.0);
INSERT INTO points VALUES('9',1,17,1798228258.595479,753664,0.0);
INSERT INTO points VALUES('9',1,20,1798228258.848534,757760,0.0);
INSERT INTO points VALUES('9',1,24,1798228259.35094,757760,0.0);
INSERT INTO points VALUES('9',1,28,1798228259.84605,589824,0.0);
INSERT INTO points VALUES('9',1,31,1798228260.34695,581632,0.01);
INSERT INTO points VALUES('9',1,36,1798228261.345986,602112,0.01);
INSERT INTO points VALUES('9',1,41,1798228262.348296,589824,0.01);
INSERT INTO points VALUES('9',1,47,1798228264.345818,761856,0.02);
INSERT INTO points VALUES('9',1,52,1798228266.349616,757760,0.03);
INSERT INTO points VALUES('9',1,57,1798228268.347042,757760,0.04);
INSERT INTO points VALUES('9',1,63,1798228272.349442,757760,0.05);
INSERT INTO points VALUES('9',1,69,1798228276.352828,757556,0.07);
INSERT INTO points VALUES('9',1,73,1798228280.354573,761856,0.09);
