BEGIN TRANSACTION;
CREATE TABLE books (saga text, cents integer);
INSERT INTO "books" VALUES('commit-reply-lost',900);
INSERT INTO "books" VALUES('killed-after-sql-commit',900);
CREATE TABLE once_tokens (
	scope TEXT NOT NULL, 
	token TEXT NOT NULL, 
	requests BIGINT NOT NULL, 
	fingerprint TEXT, 
	reply TEXT, 
	undone BOOLEAN NOT NULL, 
	changed_at DOUBLE NOT NULL, 
	PRIMARY KEY (scope, token)
);
INSERT INTO "once_tokens" VALUES('client-1','ran',1,'b5c8484e43473185a9852d66cd962be5993ceb7fa461f23408161391a8b578df','{"numbers": [{"$": "int", "v": "0x400000000000000000"}, {"$": "float", "v": "inf"}, {"$": "decimal", "v": "10.50"}, 0.1], "times": {"$": "tuple", "v": [{"$": "datetime", "v": ["2020-02-29T12:00:00+00:00"]}, {"$": "date", "v": "2020-02-29"}, {"$": "time", "v": "12:30:00"}, {"$": "timedelta", "v": [1, 2, 0]}]}, "others": {"$": "dict", "v": [[1, {"$": "bytes", "v": "AP8="}], ["$", {"$": "uuid", "v": "00000000-0000-0000-0000-000000000007"}], ["sets", [{"$": "set", "v": [1]}, {"$": "frozenset", "v": [2]}]], ["text", "it''s 5% \\ \u00e9 \ud83d\ude00"]]}}',0,1.62574581786801958087e+09);
INSERT INTO "once_tokens" VALUES('client-1','undone-early',1,NULL,NULL,1,1625745817.87498);
CREATE TABLE saga_history (
	uid TEXT NOT NULL, 
	seq INTEGER NOT NULL, 
	events TEXT NOT NULL, 
	PRIMARY KEY (uid, seq)
)
 WITHOUT ROWID

;
INSERT INTO "saga_history" VALUES('017a860085adc8e044d225552ca0b745',1,'[{"e":"pruned","t":1625745819.1258092,"state":"committed","scope":null,"owners":{"017a860085adc8e044d225552ca0b745-1-0":{"request":"59502c07de6307303868eb6ed5fdd520ccc7f71b71546ff1efea1455f88fd2eb","outcome":{"is":"done","value":"pay-1","final":true}}}}]');
INSERT INTO "saga_history" VALUES('017a8600ca4fce3e50ab2ff382d76b36',1,'[{"e":"begun","resume_within":3153600000.0,"scope":null,"t":1625745836.6238844}]');
INSERT INTO "saga_history" VALUES('017a8600ca4fce3e50ab2ff382d76b36',2,'[{"e":"released","suspend":3153600000.0,"t":1625745836.6343293}]');
INSERT INTO "saga_history" VALUES('017a8600ca4fce3e50ab2ff382d76b36',3,'[{"e":"claimed","epoch":2,"t":1625745837.0099828},{"e":"attended","resume_within":3153600000.0,"t":1625745837.0100777},{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745837.0107837},{"e":"numbered","op":0,"number":0,"request":"2bab0bdcc749531da9e0ed0868f4452b","t":1625745837.0108476},{"e":"sent","op":0,"key_life":true,"t":1625745837.0110474}]');
INSERT INTO "saga_history" VALUES('017a8600ca4fce3e50ab2ff382d76b36',4,'[{"e":"claimed","epoch":3,"lapsed":1625745839.0064304,"t":1625745839.4835033},{"e":"attended","resume_within":3153600000.0,"t":1625745839.483626},{"e":"redelivered","delivery":"01a2c1af-5e74-72be-a03f-1368947161ce/charge-d52352a3-4d3ce92427f1429c-1","attempt":2,"t":1625745839.4837584},{"e":"sent","op":0,"key_life":true,"t":1625745839.493785}]');
INSERT INTO "saga_history" VALUES('017a8600ca4fce3e50ab2ff382d76b36',5,'[{"e":"called","effect":"hold","args":{"room":"101"},"traits":"uh","after":[0],"t":1625745839.4948401},{"e":"numbered","op":1,"number":1,"request":"1b69b32e2a63c81802d8deb4664b3546","t":1625745839.494922},{"e":"sent","op":1,"key_life":true,"t":1625745839.4950893},{"e":"outcome","op":0,"attempt":2,"is":"done","value":"charge-2","t":1625745839.5033598},{"e":"told","op":0,"t":1625745839.503481}]');
INSERT INTO "saga_history" VALUES('017a8600ca4fce3e50ab2ff382d76b36',6,'[{"e":"outcome","op":1,"attempt":1,"is":"done","value":"hold-3","t":1625745839.5131755},{"e":"released","suspend":3153600000.0,"t":1625745839.52651}]');
INSERT INTO "saga_history" VALUES('017a8600ca4fce3e50ab2ff382d76b36',7,'[{"e":"claimed","epoch":4,"t":1625745839.9384978},{"e":"attended","resume_within":3153600000.0,"t":1625745839.9386384},{"e":"called","effect":"email","args":{"text":"charge-2"},"traits":"o","after":[1],"staged":true,"t":1625745839.9398425},{"e":"numbered","op":2,"number":2,"request":"7378444b6ed4f1ab76aec6b8d613b224","t":1625745839.9399316}]');
INSERT INTO "saga_history" VALUES('017a8600ca4fce3e50ab2ff382d76b36',8,'[{"e":"released","suspend":3153600000.0,"t":1625745839.9499707}]');
INSERT INTO "saga_history" VALUES('017a8600ca4fce3e50ab2ff382d76b36',9,'[{"e":"claimed","epoch":5,"t":1625745840.3619049},{"e":"commit_requested","deadline":1625832240.3619912,"t":1625745840.3619936},{"e":"moved","to":"committing","t":1625745840.3620412},{"e":"sent","op":1,"leg":"confirm","key_life":true,"t":1625745840.362345}]');
INSERT INTO "saga_history" VALUES('017a8600ca4fce3e50ab2ff382d76b36',10,'[{"e":"outcome","op":1,"attempt":1,"is":"done","value":null,"leg":"confirm","t":1625745840.3638177},{"e":"sent","op":2,"key_life":true,"t":1625745840.3639946}]');
INSERT INTO "saga_history" VALUES('017a8600ca4fce3e50ab2ff382d76b36',11,'[{"e":"outcome","op":2,"attempt":1,"is":"done","value":null,"t":1625745840.3654668},{"e":"moved","to":"committed","t":1625745840.3655586}]');
INSERT INTO "saga_history" VALUES('017a8600e129fea3f1344ed54bbe73cd',1,'[{"e":"begun","resume_within":3153600000.0,"scope":null,"t":1625745842.4740791}]');
INSERT INTO "saga_history" VALUES('017a8600e129fea3f1344ed54bbe73cd',2,'[{"e":"released","suspend":3153600000.0,"t":1625745842.4873857}]');
INSERT INTO "saga_history" VALUES('017a8600e129fea3f1344ed54bbe73cd',3,'[{"e":"claimed","epoch":2,"t":1625745842.922052},{"e":"attended","resume_within":3153600000.0,"t":1625745842.922136},{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745842.9226875},{"e":"numbered","op":0,"number":0,"request":"2bab0bdcc749531da9e0ed0868f4452b","t":1625745842.9227393},{"e":"sent","op":0,"key_life":true,"t":1625745842.9229891}]');
INSERT INTO "saga_history" VALUES('017a8600e129fea3f1344ed54bbe73cd',4,'[{"e":"called","effect":"hold","args":{"room":"101"},"traits":"uh","after":[],"t":1625745842.9259973},{"e":"numbered","op":1,"number":1,"request":"1b69b32e2a63c81802d8deb4664b3546","t":1625745842.926044},{"e":"sent","op":1,"key_life":true,"t":1625745842.9261749}]');
INSERT INTO "saga_history" VALUES('017a8600e129fea3f1344ed54bbe73cd',5,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-6","t":1625745842.9274924},{"e":"outcome","op":1,"attempt":1,"is":"done","value":"hold-7","t":1625745842.9340224},{"e":"released","suspend":3153600000.0,"t":1625745842.9344127}]');
INSERT INTO "saga_history" VALUES('017a8600e129fea3f1344ed54bbe73cd',6,'[{"e":"claimed","epoch":3,"t":1625745843.455459},{"e":"attended","resume_within":3153600000.0,"t":1625745843.455548},{"e":"called","effect":"email","args":{"text":"charge-6"},"traits":"o","after":[0,1],"staged":true,"t":1625745843.4560223},{"e":"numbered","op":2,"number":2,"request":"a081958b83558061d6a9322af2e4aa24","t":1625745843.4560647}]');
INSERT INTO "saga_history" VALUES('017a8600e129fea3f1344ed54bbe73cd',7,'[{"e":"released","suspend":3153600000.0,"t":1625745843.4580812}]');
INSERT INTO "saga_history" VALUES('017a8600e129fea3f1344ed54bbe73cd',8,'[{"e":"claimed","epoch":4,"t":1625745844.4862807},{"e":"moved","to":"aborting","reason":"its plan raised LookupError: out of stock","t":1625745844.486396},{"e":"sent","op":1,"leg":"undo","key_life":true,"t":1625745844.48741}]');
INSERT INTO "saga_history" VALUES('017a8600e129fea3f1344ed54bbe73cd',9,'[{"e":"sent","op":0,"leg":"undo","key_life":true,"t":1625745844.487889}]');
INSERT INTO "saga_history" VALUES('017a8600e129fea3f1344ed54bbe73cd',10,'[{"e":"outcome","op":1,"attempt":1,"is":"done","value":null,"leg":"undo","t":1625745844.500595},{"e":"outcome","op":0,"attempt":1,"is":"done","value":null,"leg":"undo","t":1625745844.501761},{"e":"moved","to":"aborted","t":1625745844.504009}]');
INSERT INTO "saga_history" VALUES('017a8600f3bdcdac1132b3f47a273294',1,'[{"e":"begun","resume_within":3153600000.0,"scope":null,"t":1625745847.229859}]');
INSERT INTO "saga_history" VALUES('017a8600f3bdcdac1132b3f47a273294',2,'[{"e":"released","suspend":3153600000.0,"t":1625745847.2325876}]');
INSERT INTO "saga_history" VALUES('017a8600f3bdcdac1132b3f47a273294',3,'[{"e":"claimed","epoch":2,"t":1625745848.3144126},{"e":"attended","resume_within":3153600000.0,"t":1625745848.3144877},{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745848.3152802},{"e":"numbered","op":0,"number":0,"request":"2bab0bdcc749531da9e0ed0868f4452b","t":1625745848.3153508},{"e":"sent","op":0,"key_life":true,"t":1625745848.3155863}]');
INSERT INTO "saga_history" VALUES('017a8600f3bdcdac1132b3f47a273294',4,'[{"e":"called","effect":"hold","args":{"room":"101"},"traits":"uh","after":[],"t":1625745848.3179963},{"e":"numbered","op":1,"number":1,"request":"1b69b32e2a63c81802d8deb4664b3546","t":1625745848.3180459},{"e":"sent","op":1,"key_life":true,"t":1625745848.3181572}]');
INSERT INTO "saga_history" VALUES('017a8600f3bdcdac1132b3f47a273294',5,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-10","t":1625745848.3225007},{"e":"outcome","op":1,"attempt":1,"is":"done","value":"hold-11","t":1625745848.3288536},{"e":"released","suspend":3153600000.0,"t":1625745848.3312445}]');
INSERT INTO "saga_history" VALUES('017a8600f3bdcdac1132b3f47a273294',6,'[{"e":"claimed","epoch":3,"t":1625745848.9569044},{"e":"attended","resume_within":3153600000.0,"t":1625745848.9570718},{"e":"called","effect":"email","args":{"text":"charge-10"},"traits":"o","after":[0,1],"staged":true,"t":1625745848.9577904},{"e":"numbered","op":2,"number":2,"request":"3e21fb4e376a5e87138eaceffd767529","t":1625745848.9578538}]');
INSERT INTO "saga_history" VALUES('017a8600f3bdcdac1132b3f47a273294',7,'[{"e":"released","suspend":3153600000.0,"t":1625745848.9621348}]');
INSERT INTO "saga_history" VALUES('017a8600f3bdcdac1132b3f47a273294',8,'[{"e":"claimed","epoch":4,"t":1625745850.1742928},{"e":"moved","to":"aborting","reason":"its workflow ended before the block did","t":1625745850.1743846},{"e":"released","t":1625745850.174421}]');
INSERT INTO "saga_history" VALUES('017a8600f3bdcdac1132b3f47a273294',9,'[{"e":"claimed","epoch":5,"t":1625745850.5415363},{"e":"sent","op":1,"leg":"undo","key_life":true,"t":1625745850.542595}]');
INSERT INTO "saga_history" VALUES('017a8600f3bdcdac1132b3f47a273294',10,'[{"e":"sent","op":0,"leg":"undo","key_life":true,"t":1625745850.5429428}]');
INSERT INTO "saga_history" VALUES('017a8600f3bdcdac1132b3f47a273294',11,'[{"e":"outcome","op":1,"attempt":1,"is":"done","value":null,"leg":"undo","t":1625745850.5462193},{"e":"outcome","op":0,"attempt":1,"is":"done","value":null,"leg":"undo","t":1625745850.5471373},{"e":"moved","to":"aborted","t":1625745850.5474665}]');
INSERT INTO "saga_history" VALUES('017a86010120c4b22f09b0ec565154b5',1,'[{"e":"begun","resume_within":60.0,"t":1625745850.6568272}]');
INSERT INTO "saga_history" VALUES('017a86010120c4b22f09b0ec565154b5',2,'[{"e":"released","suspend":3.0,"t":1625745850.6688466}]');
INSERT INTO "saga_history" VALUES('017a86010120c4b22f09b0ec565154b5',3,'[{"e":"claimed","epoch":2,"t":1625745854.1156309},{"e":"moved","to":"aborting","reason":"it was not resumed in time","t":1625745854.1175091},{"e":"moved","to":"aborted","t":1625745854.117596}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',1,'[{"e":"begun","resume_within":60.0,"scope":"tenant-1","actor":"billing-agent","context":{"budget":{"$":"decimal","v":"5000"}},"checks":["check budget","check confine(''secret'')"],"confined":["secret"],"t":1625745856.284818}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',2,'[{"e":"called","effect":"look_up","args":{"customer":7},"traits":"r","after":[],"sensitive":{"result":true},"t":1625745856.2978773},{"e":"sent","op":0,"t":1625745856.2982256},{"e":"outcome","op":0,"attempt":1,"is":"done","cut":"its effect does not record it","t":1625745856.2983623},{"e":"called","effect":"enrol","args":{"card":"4111 1111 1111 1111"},"traits":"u","after":[0],"labels":["personal"],"sensitive":{"args":["card"]},"t":1625745856.298569},{"e":"sent","op":1,"key_life":true,"t":1625745856.2986963}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',3,'[{"e":"outcome","op":1,"attempt":1,"is":"done","value":"enrol-14","t":1625745856.3017592},{"e":"called","effect":"pay","args":{"order":"committed","cents":900},"traits":"u","after":[1],"business_key":"order:committed","gated":true,"t":1625745856.3021097}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',4,'[{"e":"admitted","op":2,"t":1625745856.516363},{"e":"sent","op":2,"key_life":true,"t":1625745856.516636}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',5,'[{"e":"outcome","op":2,"attempt":1,"is":"done","value":"pay-15","t":1625745856.5241232}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',6,'[{"e":"called","effect":"hold","args":{"room":"101"},"traits":"uh","after":[2],"t":1625745856.5279818},{"e":"sent","op":3,"key_life":true,"t":1625745856.528159}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',7,'[{"e":"outcome","op":3,"attempt":1,"is":"done","value":"hold-16","t":1625745856.5339751},{"e":"called","effect":"ship","args":{"item":"lamp"},"traits":"","after":[3],"staged":true,"t":1625745856.5342588}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',8,'[{"e":"called","effect":"open_ticket","args":{"topic":"delivery"},"traits":"","after":[3],"staged":true,"t":1625745856.5377035}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',9,'[{"e":"called","effect":"annotate","args":{"topic":{"$":"ref","v":["017a8601171cc28058086df179ef1ef9-1-5","topic"]}},"traits":"","after":[3,5],"uses":[5],"writes":["ticket:017a8601171cc28058086df179ef1ef9-1-5.topic"],"commutes":"notes","gated":true,"staged":true,"t":1625745856.539512},{"e":"queued","t":1625745856.5396917}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',10,'[{"e":"admitted","op":6,"t":1625745856.5535643}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',11,'[{"e":"called","effect":"email","args":{"text":"shipped"},"traits":"o","after":[3],"staged":true,"t":1625745856.555355}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',12,'[{"e":"commit_requested","deadline":1625832256.5611331,"t":1625745856.5611389}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',13,'[{"e":"checked","t":1625745856.5658214},{"e":"moved","to":"committing","t":1625745856.5659711},{"e":"sent","op":4,"settles_within":60.0,"t":1625745856.5662656}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',14,'[{"e":"outcome","op":4,"attempt":1,"is":"claimed","value":"ship-17","t":1625745856.569737}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',15,'[{"e":"outcome","op":4,"via":"probe","began":1625745856.5725007,"is":"done","value":"ship-17","t":1625745856.5727851}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',16,'[{"e":"sent","op":5,"key_life":true,"t":1625745856.581336}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',17,'[{"e":"outcome","op":5,"attempt":1,"is":"done","value":{"id":"open_ticket-18","topic":"delivery"},"writes":["ticket:open_ticket-18"],"t":1625745856.5854423},{"e":"named","op":6,"writes":["ticket:delivery"],"t":1625745856.585882},{"e":"sent","op":6,"filled":{"topic":"delivery"},"key_life":true,"t":1625745856.5880532}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',18,'[{"e":"outcome","op":6,"attempt":1,"is":"done","value":null,"t":1625745856.5938506},{"e":"sent","op":3,"leg":"confirm","key_life":true,"t":1625745856.5941312}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',19,'[{"e":"outcome","op":3,"attempt":1,"is":"done","value":null,"leg":"confirm","t":1625745856.5980525},{"e":"sent","op":7,"key_life":true,"t":1625745856.5984406}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',20,'[{"e":"outcome","op":7,"attempt":1,"is":"done","value":null,"t":1625745856.6010554},{"e":"moved","to":"committed","t":1625745856.6013415}]');
INSERT INTO "saga_history" VALUES('017a8601171cc28058086df179ef1ef9',21,'[{"e":"announced","count":1,"t":1625745856.607666}]');
INSERT INTO "saga_history" VALUES('017a860118869613f8d7122e1257277b',1,'[{"e":"begun","resume_within":60.0,"t":1625745856.6466744}]');
INSERT INTO "saga_history" VALUES('017a860118869613f8d7122e1257277b',2,'[{"e":"called","effect":"pay","args":{"order":"aborted","cents":900},"traits":"u","after":[],"business_key":"order:aborted","gated":true,"t":1625745856.6579487}]');
INSERT INTO "saga_history" VALUES('017a860118869613f8d7122e1257277b',3,'[{"e":"admitted","op":0,"t":1625745856.6698358},{"e":"sent","op":0,"key_life":true,"t":1625745856.6701581}]');
INSERT INTO "saga_history" VALUES('017a860118869613f8d7122e1257277b',4,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"pay-22","t":1625745856.674528}]');
INSERT INTO "saga_history" VALUES('017a860118869613f8d7122e1257277b',5,'[{"e":"called","effect":"offer","args":{"cents":50},"traits":"uo","after":[0],"t":1625745856.6776016},{"e":"sent","op":1,"key_life":true,"t":1625745856.677783}]');
INSERT INTO "saga_history" VALUES('017a860118869613f8d7122e1257277b',6,'[{"e":"outcome","op":1,"attempt":1,"is":"done","value":"offer-23","t":1625745856.6799}]');
INSERT INTO "saga_history" VALUES('017a860118869613f8d7122e1257277b',7,'[{"e":"called","effect":"email","args":{"text":"shipped"},"traits":"o","after":[1],"staged":true,"t":1625745856.6814628}]');
INSERT INTO "saga_history" VALUES('017a860118869613f8d7122e1257277b',8,'[{"e":"called","effect":"fill","args":{"boxes":3},"traits":"u","after":[1],"t":1625745856.6856334},{"e":"sent","op":3,"key_life":true,"t":1625745856.6858284}]');
INSERT INTO "saga_history" VALUES('017a860118869613f8d7122e1257277b',9,'[{"e":"outcome","op":3,"attempt":1,"is":"partial","value":"fill-24","t":1625745856.6879952},{"e":"left","op":3,"t":1625745856.6881492}]');
INSERT INTO "saga_history" VALUES('017a860118869613f8d7122e1257277b',10,'[{"e":"moved","to":"aborting","reason":"its plan raised saga ''aborted'': fill (017a860118869613f8d7122e1257277b-1-3) is partial (only part of it happened). The saga cannot commit; aborting undoes that part","t":1625745856.696217},{"e":"sent","op":3,"leg":"undo","key_life":true,"t":1625745856.6964953}]');
INSERT INTO "saga_history" VALUES('017a860118869613f8d7122e1257277b',11,'[{"e":"outcome","op":3,"attempt":1,"is":"done","value":null,"leg":"undo","t":1625745856.7024674},{"e":"sent","op":1,"leg":"undo","key_life":true,"t":1625745856.7027767}]');
INSERT INTO "saga_history" VALUES('017a860118869613f8d7122e1257277b',12,'[{"e":"outcome","op":1,"attempt":1,"is":"done","value":null,"leg":"undo","t":1625745856.7057958},{"e":"sent","op":0,"leg":"undo","key_life":true,"t":1625745856.7060208}]');
INSERT INTO "saga_history" VALUES('017a860118869613f8d7122e1257277b',13,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":null,"leg":"undo","t":1625745856.707744},{"e":"moved","to":"aborted","t":1625745856.7078984}]');
INSERT INTO "saga_history" VALUES('017a860118d51b4acf681e2e4cdbc47b',1,'[{"e":"begun","resume_within":60.0,"t":1625745856.7251718}]');
INSERT INTO "saga_history" VALUES('017a860118d51b4acf681e2e4cdbc47b',2,'[{"e":"called","effect":"enrol","args":{"card":"***"},"traits":"u","after":[],"labels":["personal"],"sensitive":{},"t":1625745856.734069},{"e":"sent","op":0,"key_life":true,"t":1625745856.734374}]');
INSERT INTO "saga_history" VALUES('017a860118d51b4acf681e2e4cdbc47b',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"***","t":1625745856.7355037,"cut":"it was erased"},{"e":"called","effect":"pay","args":{"order":"***","cents":"***"},"traits":"u","after":[0],"business_key":"erased:1","gated":true,"t":1625745856.7357922}]');
INSERT INTO "saga_history" VALUES('017a860118d51b4acf681e2e4cdbc47b',4,'[{"e":"admitted","op":1,"t":1625745856.7454112},{"e":"sent","op":1,"key_life":true,"t":1625745856.7455714}]');
INSERT INTO "saga_history" VALUES('017a860118d51b4acf681e2e4cdbc47b',5,'[{"e":"outcome","op":1,"attempt":1,"is":"done","value":"***","t":1625745856.7520192,"cut":"it was erased"}]');
INSERT INTO "saga_history" VALUES('017a860118d51b4acf681e2e4cdbc47b',6,'[{"e":"commit_requested","deadline":1625832256.7556908,"t":1625745856.7556977},{"e":"moved","to":"committing","t":1625745856.7558384},{"e":"moved","to":"committed","t":1625745856.7558653},{"e":"erased","by":"ops","why":"request 17","t":1625745856.7691777}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',1,'[{"e":"begun","resume_within":60.0,"t":1625745856.7945979}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745856.8057747},{"e":"sent","op":0,"key_life":true,"t":1625745856.8059835}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',3,'[{"e":"outcome","op":0,"attempt":1,"is":"rejected","reason":"the card was declined","t":1625745856.8078423},{"e":"told","op":0,"t":1625745856.8079424}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',4,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[0],"t":1625745856.809522},{"e":"sent","op":1,"key_life":true,"t":1625745856.809637}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',5,'[{"e":"outcome","op":1,"attempt":1,"is":"not_sent","reason":"the gateway is down","retry_after":0.0,"t":1625745856.8122153}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',6,'[{"e":"sent","op":1,"key_life":true,"t":1625745856.8191657}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',7,'[{"e":"outcome","op":1,"attempt":2,"is":"not_sent","reason":"the gateway is down","retry_after":0.0,"t":1625745856.8215368},{"e":"given_up","op":1,"t":1625745856.821654},{"e":"told","op":1,"t":1625745856.8216963}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',8,'[{"e":"refused","effect":"ship","reason":"ship was not sent: it has no argument ''thing''; it takes item","branch":null,"t":1625745856.8247604}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',9,'[{"e":"excused","effect":"ship","corrected":false,"t":1625745856.827501}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',10,'[{"e":"called","effect":"email","args":{"text":"no lamp"},"traits":"o","after":[1],"call_id":"call_2","staged":true,"t":1625745856.8315148}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',11,'[{"e":"repeated","op":2,"call_id":"call_3","t":1625745856.833011}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',12,'[{"e":"called","effect":"email","args":{"text":"by mistake"},"traits":"o","after":[1],"staged":true,"t":1625745856.839731}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',13,'[{"e":"discarded","op":3,"reason":"it was withdrawn","withdrawn":true,"t":1625745856.845548}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',14,'[{"e":"commit_requested","deadline":1625832256.850142,"t":1625745856.8501482},{"e":"moved","to":"committing","t":1625745856.8502269},{"e":"sent","op":2,"key_life":true,"t":1625745856.8504162}]');
INSERT INTO "saga_history" VALUES('017a8601191a8541135473a11cd83a84',15,'[{"e":"outcome","op":2,"attempt":1,"is":"done","value":null,"t":1625745856.8522878},{"e":"moved","to":"committed","t":1625745856.852412}]');
INSERT INTO "saga_history" VALUES('017a860119662fee1cda73bcca719d57',1,'[{"e":"begun","resume_within":60.0,"t":1625745856.8702428}]');
INSERT INTO "saga_history" VALUES('017a860119662fee1cda73bcca719d57',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745856.8756714},{"e":"sent","op":0,"key_life":true,"t":1625745856.8759592}]');
INSERT INTO "saga_history" VALUES('017a860119662fee1cda73bcca719d57',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-31","t":1625745856.88598},{"e":"called","effect":"wire","args":{"cents":500},"traits":"u","after":[0],"t":1625745856.8862307},{"e":"sent","op":1,"t":1625745856.8863466}]');
INSERT INTO "saga_history" VALUES('017a860119662fee1cda73bcca719d57',4,'[{"e":"outcome","op":1,"attempt":1,"is":"lost","reason":"TimeoutError: the bank did not answer","t":1625745856.8898113},{"e":"flagged","op":1,"why":"it has no probe, and cannot be safely sent again","t":1625745856.8899531},{"e":"left","op":1,"t":1625745856.89032}]');
INSERT INTO "saga_history" VALUES('017a860119662fee1cda73bcca719d57',5,'[{"e":"called","effect":"email","args":{"text":"sent"},"traits":"o","after":[1],"staged":true,"t":1625745856.8917665}]');
INSERT INTO "saga_history" VALUES('017a860119662fee1cda73bcca719d57',6,'[{"e":"commit_requested","deadline":4779345856.896519,"t":1625745856.8965256},{"e":"released","t":1625745856.8965557}]');
INSERT INTO "saga_history" VALUES('017a860119662fee1cda73bcca719d57',7,'[{"e":"outcome","op":1,"via":"verdict","is":"rejected","reason":"it is not on the statement","by":"on-call","why":"looked it up","t":1625745856.9017386,"seen":"unknown","mail":1},{"e":"claimed","epoch":2,"t":1625745856.925955},{"e":"moved","to":"aborting","reason":"wire failed: it is not on the statement","t":1625745856.9260063},{"e":"sent","op":0,"leg":"undo","key_life":true,"t":1625745856.9263268}]');
INSERT INTO "saga_history" VALUES('017a860119662fee1cda73bcca719d57',8,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":null,"leg":"undo","t":1625745856.9298668},{"e":"moved","to":"aborted","t":1625745856.9300277}]');
INSERT INTO "saga_history" VALUES('017a860119662fee1cda73bcca719d57',9,'[{"e":"disputed","op":1,"via":"person","by":"support","why":"the payee has it","t":1625745856.9346192,"mail":2},{"e":"claimed","epoch":3,"t":1625745856.948989}]');
INSERT INTO "saga_history" VALUES('017a860119662fee1cda73bcca719d57',10,'[{"e":"waived","op":1,"by":"on-call","why":"it is written off","t":1625745856.9574943,"seen":"failed","mail":3},{"e":"claimed","epoch":4,"t":1625745863.7243016}]');
INSERT INTO "saga_history" VALUES('017a860119ccc6374709e860e0c6cfc4',1,'[{"e":"begun","resume_within":60.0,"t":1625745856.9728186}]');
INSERT INTO "saga_history" VALUES('017a860119ccc6374709e860e0c6cfc4',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745856.9817395},{"e":"sent","op":0,"key_life":true,"t":1625745856.9819417}]');
INSERT INTO "saga_history" VALUES('017a860119ccc6374709e860e0c6cfc4',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-34","t":1625745856.9832773},{"e":"moved","to":"aborting","reason":"its plan raised LookupError: out of stock","t":1625745856.9834225},{"e":"sent","op":0,"leg":"undo","key_life":true,"t":1625745856.9836}]');
INSERT INTO "saga_history" VALUES('017a860119ccc6374709e860e0c6cfc4',4,'[{"e":"outcome","op":0,"attempt":1,"is":"denied","reason":"the account is frozen","leg":"undo","t":1625745856.9854808},{"e":"given_up","op":0,"leg":"undo","t":1625745856.9856126},{"e":"flagged","op":0,"why":"it could not be undone","leg":"undo","t":1625745856.9856584},{"e":"released","t":1625745856.9859462}]');
INSERT INTO "saga_history" VALUES('017a860119ccc6374709e860e0c6cfc4',5,'[{"e":"retried","op":0,"by":"on-call","why":"the account is open again","t":1625745856.9894109,"seen":"failed","leg":"undo","mail":1},{"e":"claimed","epoch":2,"t":1625745863.705672},{"e":"sent","op":0,"leg":"undo","key_life":true,"t":1625745863.705935}]');
INSERT INTO "saga_history" VALUES('017a860119ccc6374709e860e0c6cfc4',6,'[{"e":"outcome","op":0,"attempt":2,"is":"done","value":null,"leg":"undo","t":1625745863.7295268},{"e":"moved","to":"aborted","t":1625745863.729691}]');
INSERT INTO "saga_history" VALUES('017a86011a100c0b29f2e45f91c79449',1,'[{"e":"begun","resume_within":60.0,"scope":"tenant-1","actor":"billing-agent","t":1625745857.0400996}]');
INSERT INTO "saga_history" VALUES('017a86011a100c0b29f2e45f91c79449',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745857.065659},{"e":"sent","op":0,"key_life":true,"t":1625745857.065941}]');
INSERT INTO "saga_history" VALUES('017a86011a100c0b29f2e45f91c79449',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-35","t":1625745857.0707624},{"e":"called","effect":"payout","args":{"cents":700},"traits":"","after":[0],"staged":true,"approval":true,"gated":true,"t":1625745857.0709975},{"e":"queued","t":1625745857.0711088}]');
INSERT INTO "saga_history" VALUES('017a86011a100c0b29f2e45f91c79449',4,'[{"e":"admitted","op":1,"preview":7,"t":1625745857.0912986}]');
INSERT INTO "saga_history" VALUES('017a86011a100c0b29f2e45f91c79449',5,'[{"e":"commit_requested","deadline":4779345857.09441,"t":1625745857.0944164},{"e":"released","t":1625745857.094485}]');
INSERT INTO "saga_history" VALUES('017a86011a100c0b29f2e45f91c79449',6,'[{"e":"denied","op":1,"by":"finance","why":"too much","t":1625745857.103523,"mail":1},{"e":"claimed","epoch":2,"t":1625745863.68742},{"e":"moved","to":"aborting","reason":"payout needs approval, and finance denied it: too much","t":1625745863.6874506},{"e":"sent","op":0,"leg":"undo","key_life":true,"t":1625745863.6877246}]');
INSERT INTO "saga_history" VALUES('017a86011a100c0b29f2e45f91c79449',7,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":null,"leg":"undo","t":1625745863.7299614},{"e":"moved","to":"aborted","t":1625745863.7300367}]');
INSERT INTO "saga_history" VALUES('017a86011a76bbfe6a9f59971d5e5c7d',1,'[{"e":"begun","resume_within":60.0,"scope":"tenant-1","actor":"billing-agent","t":1625745857.1427696}]');
INSERT INTO "saga_history" VALUES('017a86011a76bbfe6a9f59971d5e5c7d',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745857.1492622},{"e":"sent","op":0,"key_life":true,"t":1625745857.1494958}]');
INSERT INTO "saga_history" VALUES('017a86011a76bbfe6a9f59971d5e5c7d',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-36","t":1625745857.1537783},{"e":"called","effect":"payout","args":{"cents":700},"traits":"","after":[0],"staged":true,"approval":true,"gated":true,"t":1625745857.1539583},{"e":"queued","t":1625745857.154029}]');
INSERT INTO "saga_history" VALUES('017a86011a76bbfe6a9f59971d5e5c7d',4,'[{"e":"admitted","op":1,"preview":7,"t":1625745857.1657252}]');
INSERT INTO "saga_history" VALUES('017a86011a76bbfe6a9f59971d5e5c7d',5,'[{"e":"commit_requested","deadline":4779345857.168015,"t":1625745857.1680195},{"e":"released","t":1625745857.1680365}]');
INSERT INTO "saga_history" VALUES('017a86011a76bbfe6a9f59971d5e5c7d',6,'[{"e":"approved","op":1,"until":1625745857.1815789,"by":"finance","why":"","t":1625745857.171579,"mail":1},{"e":"claimed","epoch":2,"t":1625745863.6855948},{"e":"expired","op":1,"t":1625745863.685668},{"e":"released","t":1625745863.6857064}]');
INSERT INTO "saga_history" VALUES('017a86011b2e79d5666c934a2c0b1d14',1,'[{"e":"begun","resume_within":60.0,"t":1625745857.326529}]');
INSERT INTO "saga_history" VALUES('017a86011b2e79d5666c934a2c0b1d14',2,'[{"e":"called","effect":"post","args":{"cents":900},"traits":"u","after":[],"t":1625745857.3416538},{"e":"sent","op":0,"atomic":true,"t":1625745857.341797}]');
INSERT INTO "saga_history" VALUES('017a86011b2e79d5666c934a2c0b1d14',3,'[{"e":"doubted","t":1625745857.3681803}]');
INSERT INTO "saga_history" VALUES('017a86011b2e79d5666c934a2c0b1d14',4,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":900,"t":1625745857.35409,"mail":1},{"e":"commit_requested","deadline":1625832257.3856306,"t":1625745857.3856373},{"e":"moved","to":"committing","t":1625745857.3857102},{"e":"moved","to":"committed","t":1625745857.3857284}]');
INSERT INTO "saga_history" VALUES('017a86013113ed56bdbddae851639cb5',1,'[{"e":"begun","resume_within":900.0,"t":1625745862.9319718}]');
INSERT INTO "saga_history" VALUES('017a86013113ed56bdbddae851639cb5',2,'[{"e":"called","effect":"ask","args":{},"traits":"","after":[],"call_id":"call_1","t":1625745862.958453},{"e":"sent","op":0,"t":1625745862.9586926}]');
INSERT INTO "saga_history" VALUES('017a86013113ed56bdbddae851639cb5',3,'[{"e":"outcome","op":0,"attempt":1,"is":"not_sent","reason":"it was paused to ask a person","paused":true,"t":1625745862.9698904},{"e":"left","op":0,"t":1625745862.9700103},{"e":"released","suspend":86400.0,"t":1625745862.9700608}]');
INSERT INTO "saga_history" VALUES('017a86013113ed56bdbddae851639cb5',4,'[{"e":"claimed","epoch":2,"t":1625745862.9982667},{"e":"attended","resume_within":900.0,"t":1625745862.9983497},{"e":"released","suspend":86400.0,"t":1625745862.9984412}]');
INSERT INTO "saga_history" VALUES('017a86013113ed56bdbddae851639cb5',5,'[{"e":"claimed","epoch":3,"t":1625745863.0247462},{"e":"attended","resume_within":900.0,"t":1625745863.0248275},{"e":"unpaused","op":0,"t":1625745863.0250123},{"e":"sent","op":0,"t":1625745863.0251205}]');
INSERT INTO "saga_history" VALUES('017a86013113ed56bdbddae851639cb5',6,'[{"e":"outcome","op":0,"attempt":2,"is":"done","value":"yes","t":1625745863.0296159},{"e":"told","op":0,"t":1625745863.0297081}]');
INSERT INTO "saga_history" VALUES('017a86013113ed56bdbddae851639cb5',7,'[{"e":"heard","ops":[[0,"confirmed"]],"t":1625745863.033467},{"e":"released","suspend":900.0,"t":1625745863.0335186}]');
INSERT INTO "saga_history" VALUES('017a86013113ed56bdbddae851639cb5',8,'[{"e":"claimed","epoch":4,"t":1625745863.055155},{"e":"commit_requested","deadline":1625832263.0552087,"t":1625745863.0552106},{"e":"moved","to":"committing","t":1625745863.0552492},{"e":"moved","to":"committed","t":1625745863.0552626}]');
INSERT INTO "saga_history" VALUES('017a860131ca0f938d4ae562bea640bc',1,'[{"e":"begun","resume_within":900.0,"t":1625745863.114107}]');
INSERT INTO "saga_history" VALUES('017a860131ca0f938d4ae562bea640bc',2,'[{"e":"called","effect":"ship","args":{"item":"lamp"},"traits":"","after":[],"call_id":"call_1","staged":true,"t":1625745863.1377838}]');
INSERT INTO "saga_history" VALUES('017a860131ca0f938d4ae562bea640bc',3,'[{"e":"heard","ops":[[0,"staged"]],"t":1625745863.1413853},{"e":"released","suspend":900.0,"t":1625745863.141455}]');
INSERT INTO "saga_history" VALUES('017a860131ca0f938d4ae562bea640bc',4,'[{"e":"claimed","epoch":2,"t":1625745863.1828969},{"e":"commit_requested","deadline":1625832263.1829555,"t":1625745863.182958},{"e":"moved","to":"committing","t":1625745863.1830046},{"e":"sent","op":0,"settles_within":60.0,"t":1625745863.183291}]');
INSERT INTO "saga_history" VALUES('017a860131ca0f938d4ae562bea640bc',5,'[{"e":"outcome","op":0,"attempt":1,"is":"claimed","value":"ship-37","t":1625745863.1937282}]');
INSERT INTO "saga_history" VALUES('017a860131ca0f938d4ae562bea640bc',6,'[{"e":"outcome","op":0,"via":"probe","began":1625745863.1973414,"is":"done","value":"ship-37","t":1625745863.1975589},{"e":"moved","to":"committed","t":1625745863.1977055}]');
INSERT INTO "saga_history" VALUES('017a860131ca0f938d4ae562bea640bc',7,'[{"e":"gated","why":"unseen","t":1625745863.2030144,"mail":1},{"e":"heard","ops":[[0,"confirmed"]],"t":1625745863.2192237,"mail":2},{"e":"claimed","epoch":3,"t":1625745863.726315}]');
INSERT INTO "saga_history" VALUES('017a8601324308d67de08f62c6b20659',1,'[{"e":"begun","resume_within":900.0,"t":1625745863.235063}]');
INSERT INTO "saga_history" VALUES('017a8601324308d67de08f62c6b20659',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"call_id":"call_2","t":1625745863.2416084},{"e":"sent","op":0,"key_life":true,"t":1625745863.241817}]');
INSERT INTO "saga_history" VALUES('017a8601324308d67de08f62c6b20659',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-38","t":1625745863.245686},{"e":"heard","ops":[[0,"confirmed"]],"t":1625745863.2457967},{"e":"released","suspend":900.0,"t":1625745863.2458258}]');
INSERT INTO "saga_history" VALUES('017a8601324308d67de08f62c6b20659',4,'[{"e":"claimed","epoch":2,"t":1625745863.262004},{"e":"attended","resume_within":900.0,"t":1625745863.2620633},{"e":"called","effect":"email","args":{"text":"paid"},"traits":"o","after":[0],"call_id":"call_3","staged":true,"t":1625745863.2622566}]');
INSERT INTO "saga_history" VALUES('017a8601324308d67de08f62c6b20659',5,'[{"e":"heard","ops":[[1,"staged"]],"t":1625745863.2653701},{"e":"released","suspend":900.0,"t":1625745863.2654216}]');
INSERT INTO "saga_history" VALUES('017a8601324308d67de08f62c6b20659',6,'[{"e":"claimed","epoch":3,"t":1625745863.290427},{"e":"attended","resume_within":900.0,"t":1625745863.29049},{"e":"released","suspend":3153600000.0,"t":1625745863.2905657}]');
INSERT INTO "saga_history" VALUES('017a8601329f1d03aac0c12cea6010cf',1,'[{"e":"begun","resume_within":60.0,"touches":["stock:desk"],"t":1625745863.327154}]');
INSERT INTO "saga_history" VALUES('017a8601329f1d03aac0c12cea6010cf',2,'[{"e":"called","effect":"put","args":{"item":"desk","count":9},"traits":"u","after":[],"writes":["stock:desk"],"gated":true,"t":1625745863.3658948},{"e":"admitted","op":0,"t":1625745863.3659973},{"e":"sent","op":0,"before":10,"key_life":true,"t":1625745863.3662853}]');
INSERT INTO "saga_history" VALUES('017a8601329f1d03aac0c12cea6010cf',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"put-39","t":1625745863.3696492},{"e":"called","effect":"pay","args":{"order":"holder","cents":900},"traits":"u","after":[0],"business_key":"order:holder","gated":true,"t":1625745863.3699815}]');
INSERT INTO "saga_history" VALUES('017a8601329f1d03aac0c12cea6010cf',4,'[{"e":"admitted","op":1,"t":1625745863.381526},{"e":"sent","op":1,"key_life":true,"t":1625745863.3816755}]');
INSERT INTO "saga_history" VALUES('017a8601329f1d03aac0c12cea6010cf',5,'[{"e":"outcome","op":1,"attempt":1,"is":"done","value":"pay-40","t":1625745863.3856375}]');
INSERT INTO "saga_history" VALUES('017a8601329f1d03aac0c12cea6010cf',6,'[{"e":"released","suspend":3153600000.0,"t":1625745863.3894029}]');
INSERT INTO "saga_history" VALUES('017a860132e9f863e913d6f9bf225ba8',1,'[{"e":"begun","resume_within":60.0,"enqueued":true,"t":1625745863.4020238},{"e":"called","effect":"put","args":{"item":"desk","count":8},"traits":"u","after":[],"writes":["stock:desk"],"gated":true,"staged":true,"t":1625745863.4022512},{"e":"commit_requested","deadline":1625832263.4022925,"t":1625745863.4022942}]');
INSERT INTO "saga_history" VALUES('017a860132e9f863e913d6f9bf225ba8',2,'[{"e":"claimed","epoch":2,"t":1625745863.6952686},{"e":"queued","t":1625745863.6954737}]');
INSERT INTO "saga_history" VALUES('017a860132e9f863e913d6f9bf225ba8',3,'[{"e":"released","t":1625745864.6665092}]');
INSERT INTO "saga_history" VALUES('017a860132e9f863e913d6f9bf225ba8',4,'[{"e":"claimed","epoch":3,"t":1625745864.9034793}]');
INSERT INTO "saga_history" VALUES('017a860132e9f863e913d6f9bf225ba8',5,'[{"e":"released","t":1625745865.7721806}]');
INSERT INTO "saga_history" VALUES('017a860132e9f863e913d6f9bf225ba8',6,'[{"e":"claimed","epoch":4,"t":1625745866.2472043}]');
INSERT INTO "saga_history" VALUES('017a860132e9f863e913d6f9bf225ba8',7,'[{"e":"released","t":1625745866.9708803}]');
INSERT INTO "saga_history" VALUES('017a860132e9f863e913d6f9bf225ba8',8,'[{"e":"claimed","epoch":5,"t":1625745867.569604}]');
INSERT INTO "saga_history" VALUES('017a860132e9f863e913d6f9bf225ba8',9,'[{"e":"released","t":1625745868.3407414}]');
INSERT INTO "saga_history" VALUES('017a860132f9913860d41736be5a2edb',1,'[{"e":"begun","resume_within":60.0,"t":1625745863.4176219}]');
INSERT INTO "saga_history" VALUES('017a860132f9913860d41736be5a2edb',2,'[{"e":"called","effect":"get","args":{"item":"desk"},"traits":"r","after":[],"reads":["stock:desk"],"gated":true,"t":1625745863.4216363},{"e":"queued","t":1625745863.4218192}]');
INSERT INTO "saga_history" VALUES('017a860132f9913860d41736be5a2edb',3,'[{"e":"admitted","op":0,"reading":{"stock:desk":["017a8601329f1d03aac0c12cea6010cf-1-0"]},"t":1625745863.4324334},{"e":"sent","op":0,"t":1625745863.432618},{"e":"outcome","op":0,"attempt":1,"is":"done","value":9,"t":1625745863.432722},{"e":"read","op":0,"seen":{"stock:desk":{"017a8601329f1d03aac0c12cea6010cf-1-0":"holder"}},"t":1625745863.4393826}]');
INSERT INTO "saga_history" VALUES('017a860132f9913860d41736be5a2edb',4,'[{"e":"called","effect":"email","args":{"text":"9 left"},"traits":"o","after":[0],"staged":true,"t":1625745863.4496262}]');
INSERT INTO "saga_history" VALUES('017a860132f9913860d41736be5a2edb',5,'[{"e":"commit_requested","deadline":4779345863.452282,"t":1625745863.4522872},{"e":"released","t":1625745863.4523118}]');
INSERT INTO "saga_history" VALUES('017a860132f9913860d41736be5a2edb',6,'[{"e":"claimed","epoch":2,"t":1625745863.6961083}]');
INSERT INTO "saga_history" VALUES('017a860132f9913860d41736be5a2edb',7,'[{"e":"released","t":1625745864.6937215}]');
INSERT INTO "saga_history" VALUES('017a860132f9913860d41736be5a2edb',8,'[{"e":"claimed","epoch":3,"t":1625745864.9125338}]');
INSERT INTO "saga_history" VALUES('017a860132f9913860d41736be5a2edb',9,'[{"e":"released","t":1625745865.8637526}]');
INSERT INTO "saga_history" VALUES('017a860132f9913860d41736be5a2edb',10,'[{"e":"claimed","epoch":4,"t":1625745866.2481039}]');
INSERT INTO "saga_history" VALUES('017a860132f9913860d41736be5a2edb',11,'[{"e":"released","t":1625745867.221705}]');
INSERT INTO "saga_history" VALUES('017a860132f9913860d41736be5a2edb',12,'[{"e":"claimed","epoch":5,"t":1625745867.5703955}]');
INSERT INTO "saga_history" VALUES('017a860132f9913860d41736be5a2edb',13,'[{"e":"released","t":1625745868.5538397}]');
INSERT INTO "saga_history" VALUES('017a860133255d63fee5cb1cbc2db24a',1,'[{"e":"begun","resume_within":60.0,"t":1625745863.461413}]');
INSERT INTO "saga_history" VALUES('017a860133255d63fee5cb1cbc2db24a',2,'[{"e":"called","effect":"pay","args":{"order":"holder","cents":900},"traits":"u","after":[],"business_key":"order:holder","gated":true,"t":1625745863.4656277}]');
INSERT INTO "saga_history" VALUES('017a860133255d63fee5cb1cbc2db24a',3,'[{"e":"admitted","op":0,"joined":"017a8601329f1d03aac0c12cea6010cf-1-1","t":1625745863.4741967},{"e":"outcome","op":0,"via":"owner","is":"done","value":"pay-40","final":false,"t":1625745863.4745317}]');
INSERT INTO "saga_history" VALUES('017a860133255d63fee5cb1cbc2db24a',4,'[{"e":"called","effect":"email","args":{"text":"paid"},"traits":"o","after":[0],"staged":true,"t":1625745863.4833813}]');
INSERT INTO "saga_history" VALUES('017a860133255d63fee5cb1cbc2db24a',5,'[{"e":"commit_requested","deadline":4779345863.493672,"t":1625745863.4936848},{"e":"released","t":1625745863.4937127}]');
INSERT INTO "saga_history" VALUES('017a860133255d63fee5cb1cbc2db24a',6,'[{"e":"claimed","epoch":2,"t":1625745863.6891243}]');
INSERT INTO "saga_history" VALUES('017a860133255d63fee5cb1cbc2db24a',7,'[{"e":"queued","t":1625745863.7430327}]');
INSERT INTO "saga_history" VALUES('017a860133255d63fee5cb1cbc2db24a',8,'[{"e":"released","t":1625745864.6705155}]');
INSERT INTO "saga_history" VALUES('017a860133255d63fee5cb1cbc2db24a',9,'[{"e":"claimed","epoch":3,"t":1625745864.9021816}]');
INSERT INTO "saga_history" VALUES('017a860133255d63fee5cb1cbc2db24a',10,'[{"e":"released","t":1625745865.9076328}]');
INSERT INTO "saga_history" VALUES('017a860133255d63fee5cb1cbc2db24a',11,'[{"e":"claimed","epoch":4,"t":1625745866.2466512}]');
INSERT INTO "saga_history" VALUES('017a860133255d63fee5cb1cbc2db24a',12,'[{"e":"released","t":1625745867.1976593}]');
INSERT INTO "saga_history" VALUES('017a860133255d63fee5cb1cbc2db24a',13,'[{"e":"claimed","epoch":5,"t":1625745867.551386}]');
INSERT INTO "saga_history" VALUES('017a860133255d63fee5cb1cbc2db24a',14,'[{"e":"released","t":1625745868.523027}]');
INSERT INTO "saga_history" VALUES('017a86013366f8aa4f106d3427d5201b',1,'[{"e":"begun","resume_within":60.0,"t":1625745863.5270264}]');
INSERT INTO "saga_history" VALUES('017a86013366f8aa4f106d3427d5201b',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745863.545533},{"e":"sent","op":0,"key_life":true,"t":1625745863.5456965}]');
INSERT INTO "saga_history" VALUES('017a86013366f8aa4f106d3427d5201b',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-41","t":1625745863.549621},{"e":"called","effect":"wire","args":{"cents":500},"traits":"u","after":[0],"t":1625745863.549764},{"e":"sent","op":1,"t":1625745863.5498354}]');
INSERT INTO "saga_history" VALUES('017a86013366f8aa4f106d3427d5201b',4,'[{"e":"outcome","op":1,"attempt":1,"is":"lost","reason":"TimeoutError: the bank did not answer","t":1625745863.552571},{"e":"flagged","op":1,"why":"it has no probe, and cannot be safely sent again","t":1625745863.5526555},{"e":"left","op":1,"t":1625745863.5528724}]');
INSERT INTO "saga_history" VALUES('017a86013366f8aa4f106d3427d5201b',5,'[{"e":"called","effect":"email","args":{"text":"sent"},"traits":"o","after":[1],"staged":true,"t":1625745863.5574749}]');
INSERT INTO "saga_history" VALUES('017a86013366f8aa4f106d3427d5201b',6,'[{"e":"commit_requested","deadline":4779345863.561388,"t":1625745863.5613923},{"e":"released","t":1625745863.561418}]');
INSERT INTO "saga_history" VALUES('017a860133a48b3581cefa5cc179c15c',1,'[{"e":"begun","resume_within":60.0,"t":1625745863.5885978}]');
INSERT INTO "saga_history" VALUES('017a860133a48b3581cefa5cc179c15c',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745863.601885},{"e":"sent","op":0,"key_life":true,"t":1625745863.602046}]');
INSERT INTO "saga_history" VALUES('017a860133a48b3581cefa5cc179c15c',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-43","t":1625745863.609849},{"e":"moved","to":"aborting","reason":"its plan raised LookupError: out of stock","t":1625745863.6099966},{"e":"sent","op":0,"leg":"undo","key_life":true,"t":1625745863.6102142}]');
INSERT INTO "saga_history" VALUES('017a860133a48b3581cefa5cc179c15c',4,'[{"e":"outcome","op":0,"attempt":1,"is":"denied","reason":"the account is frozen","leg":"undo","t":1625745863.6146958},{"e":"given_up","op":0,"leg":"undo","t":1625745863.614844},{"e":"flagged","op":0,"why":"it could not be undone","leg":"undo","t":1625745863.6148925},{"e":"released","t":1625745863.6151197}]');
INSERT INTO "saga_history" VALUES('017a860133d632c7b5e5cd09c7c9a2b1',1,'[{"e":"begun","resume_within":60.0,"t":1625745863.638238}]');
INSERT INTO "saga_history" VALUES('017a860133d632c7b5e5cd09c7c9a2b1',2,'[{"e":"called","effect":"ship","args":{"item":"lamp"},"traits":"","after":[],"staged":true,"t":1625745863.6457682}]');
INSERT INTO "saga_history" VALUES('017a860133d632c7b5e5cd09c7c9a2b1',3,'[{"e":"called","effect":"email","args":{"text":"shipped"},"traits":"o","after":[],"staged":true,"t":1625745863.6495657}]');
INSERT INTO "saga_history" VALUES('017a860133d632c7b5e5cd09c7c9a2b1',4,'[{"e":"commit_requested","deadline":4779345863.654182,"t":1625745863.654189},{"e":"released","t":1625745863.6542144},{"e":"moved","to":"committing","t":1625745863.654263}]');
INSERT INTO "saga_history" VALUES('017a860133d632c7b5e5cd09c7c9a2b1',5,'[{"e":"claimed","epoch":2,"t":1625745863.7255943},{"e":"sent","op":0,"settles_within":60.0,"t":1625745863.725873}]');
INSERT INTO "saga_history" VALUES('017a860133d632c7b5e5cd09c7c9a2b1',6,'[{"e":"outcome","op":0,"attempt":1,"is":"claimed","value":"ship-46","t":1625745863.7445686}]');
INSERT INTO "saga_history" VALUES('017a860133d632c7b5e5cd09c7c9a2b1',7,'[{"e":"outcome","op":0,"via":"probe","began":1625745863.756587,"is":"done","value":"ship-46","t":1625745863.7568188},{"e":"sent","op":1,"key_life":true,"t":1625745863.7577996}]');
INSERT INTO "saga_history" VALUES('017a860133d632c7b5e5cd09c7c9a2b1',8,'[{"e":"outcome","op":1,"attempt":1,"is":"rejected","reason":"the mailbox is full","t":1625745863.8016734},{"e":"flagged","op":1,"why":"it failed, and the commit is past the point of no return","t":1625745863.8018665},{"e":"released","t":1625745863.8021958}]');
INSERT INTO "saga_history" VALUES('017a8601381293415704ba431148ca0f',1,'[{"e":"begun","resume_within":60.0,"scope":"tenant-1","actor":"billing-agent","checks":["check budget"],"confined":[],"t":1625745864.722619}]');
INSERT INTO "saga_history" VALUES('017a8601381293415704ba431148ca0f',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745864.7345479},{"e":"sent","op":0,"key_life":true,"t":1625745864.734726}]');
INSERT INTO "saga_history" VALUES('017a8601381293415704ba431148ca0f',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-47","t":1625745864.741106},{"e":"called","effect":"payout","args":{"cents":700},"traits":"","after":[0],"staged":true,"approval":true,"gated":true,"t":1625745864.741364},{"e":"queued","t":1625745864.7414484}]');
INSERT INTO "saga_history" VALUES('017a8601381293415704ba431148ca0f',4,'[{"e":"admitted","op":1,"preview":7,"t":1625745864.7656064}]');
INSERT INTO "saga_history" VALUES('017a8601381293415704ba431148ca0f',5,'[{"e":"commit_requested","deadline":4779345864.770463,"t":1625745864.770469},{"e":"released","t":1625745864.7704918}]');
INSERT INTO "saga_history" VALUES('017a8601386c6f688560531cdbf05f63',1,'[{"e":"begun","resume_within":60.0,"t":1625745864.8124783}]');
INSERT INTO "saga_history" VALUES('017a8601386c6f688560531cdbf05f63',2,'[{"e":"called","effect":"render","args":{"pages":3},"traits":"","after":[],"t":1625745864.8299685},{"e":"sent","op":0,"t":1625745864.8301618}]');
INSERT INTO "saga_history" VALUES('017a8601386c6f688560531cdbf05f63',3,'[{"e":"outcome","op":0,"attempt":1,"is":"pending","handle":"render-48","t":1625745864.8336854}]');
INSERT INTO "saga_history" VALUES('017a8601386c6f688560531cdbf05f63',4,'[{"e":"called","effect":"email","args":{"text":{"$":"ref","v":["017a8601386c6f688560531cdbf05f63-1-0"]}},"traits":"o","after":[0],"uses":[0],"staged":true,"t":1625745864.841881}]');
INSERT INTO "saga_history" VALUES('017a8601386c6f688560531cdbf05f63',5,'[{"e":"commit_requested","deadline":4779345864.8494215,"t":1625745864.8494256},{"e":"released","t":1625745864.8494484}]');
INSERT INTO "saga_history" VALUES('017a8601485a3f9b0c572b8daab796cf',1,'[{"e":"begun","resume_within":60.0,"t":1625745868.8903582}]');
INSERT INTO "saga_history" VALUES('017a8601485a3f9b0c572b8daab796cf',2,'[{"e":"called","effect":"retired","args":{},"traits":"u","after":[],"t":1625745868.8989081},{"e":"sent","op":0,"key_life":true,"t":1625745868.899167}]');
INSERT INTO "saga_history" VALUES('017a8601485a3f9b0c572b8daab796cf',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"retired-49","t":1625745868.9059737},{"e":"released","suspend":3153600000.0,"t":1625745868.9061258}]');
INSERT INTO "saga_history" VALUES('017a8601485a3f9b0c572b8daab796cf',4,'[{"e":"claimed","epoch":2,"t":1625745868.9422944},{"e":"moved","to":"aborting","reason":"it was aborted on request","t":1625745868.9426413},{"e":"parked","needs":"retired","t":1625745868.9426866},{"e":"released","t":1625745868.942968}]');
INSERT INTO "saga_history" VALUES('017a8601489ad085b79433b4726abfbb',1,'[{"e":"begun","resume_within":60.0,"t":1625745868.9548547}]');
INSERT INTO "saga_history" VALUES('017a8601489ad085b79433b4726abfbb',2,'[{"e":"called","effect":"transfer","args":{"cents":900},"traits":"","after":[],"t":1625745868.965997},{"e":"sent","op":0,"t":1625745868.9662075}]');
INSERT INTO "saga_history" VALUES('017a8601489ad085b79433b4726abfbb',3,'[{"e":"outcome","op":0,"attempt":1,"is":"pending","handle":{"job":"transfer-50"},"t":1625745868.9723644}]');
INSERT INTO "saga_history" VALUES('017a8601489ad085b79433b4726abfbb',4,'[{"e":"called","effect":"email","args":{"text":"sent"},"traits":"o","after":[0],"staged":true,"t":1625745868.9746008}]');
INSERT INTO "saga_history" VALUES('017a8601489ad085b79433b4726abfbb',5,'[{"e":"commit_requested","deadline":4779345868.979391,"t":1625745868.9793975},{"e":"released","t":1625745868.9794214}]');
INSERT INTO "saga_history" VALUES('017a860148bd2eaa331729fcd625bb15',1,'[{"e":"begun","resume_within":60.0,"t":1625745868.997541}]');
INSERT INTO "saga_history" VALUES('017a860148bd2eaa331729fcd625bb15',2,'[{"e":"branched","name":"air","parent":null,"t":1625745869.0019429},{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"branch":0,"t":1625745869.0022252},{"e":"sent","op":0,"key_life":true,"t":1625745869.002403}]');
INSERT INTO "saga_history" VALUES('017a860148bd2eaa331729fcd625bb15',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-51","t":1625745869.0098376},{"e":"called","effect":"email","args":{"text":"by air"},"traits":"o","after":[0],"branch":0,"staged":true,"t":1625745869.0100753}]');
INSERT INTO "saga_history" VALUES('017a860148bd2eaa331729fcd625bb15',4,'[{"e":"lost","branch":0,"t":1625745869.0134673}]');
INSERT INTO "saga_history" VALUES('017a860148bd2eaa331729fcd625bb15',5,'[{"e":"sent","op":0,"leg":"undo","key_life":true,"t":1625745869.0177314}]');
INSERT INTO "saga_history" VALUES('017a860148bd2eaa331729fcd625bb15',6,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":null,"leg":"undo","t":1625745869.0218182},{"e":"branched","name":"rail","parent":null,"t":1625745869.0220633},{"e":"called","effect":"pay","args":{"order":"branches","cents":300},"traits":"u","after":[0],"business_key":"order:branches","gated":true,"branch":1,"t":1625745869.0223145}]');
INSERT INTO "saga_history" VALUES('017a860148bd2eaa331729fcd625bb15',7,'[{"e":"admitted","op":2,"t":1625745869.0350296},{"e":"sent","op":2,"key_life":true,"t":1625745869.0352068}]');
INSERT INTO "saga_history" VALUES('017a860148bd2eaa331729fcd625bb15',8,'[{"e":"outcome","op":2,"attempt":1,"is":"done","value":"pay-53","t":1625745869.0407565}]');
INSERT INTO "saga_history" VALUES('017a860148bd2eaa331729fcd625bb15',9,'[{"e":"called","effect":"email","args":{"text":"by rail"},"traits":"o","after":[2],"branch":1,"staged":true,"t":1625745869.0423732}]');
INSERT INTO "saga_history" VALUES('017a860148bd2eaa331729fcd625bb15',10,'[{"e":"kept","branch":1,"t":1625745869.0460427}]');
INSERT INTO "saga_history" VALUES('017a860148bd2eaa331729fcd625bb15',11,'[{"e":"branched","name":"seat","parent":null,"t":1625745869.0537753},{"e":"shared","op":2,"branch":2,"t":1625745869.0541275}]');
INSERT INTO "saga_history" VALUES('017a860148bd2eaa331729fcd625bb15',12,'[{"e":"kept","branch":2,"t":1625745869.055931}]');
INSERT INTO "saga_history" VALUES('017a860148bd2eaa331729fcd625bb15',13,'[{"e":"commit_requested","deadline":4779345869.061778,"t":1625745869.0617828},{"e":"released","t":1625745869.061929},{"e":"moved","to":"committing","t":1625745869.062074}]');
INSERT INTO "saga_history" VALUES('017a8601492317d3094490b1f752fca0',1,'[{"e":"begun","resume_within":60.0,"context":{"budget":{"$":"decimal","v":"5000"}},"t":1625745869.091137}]');
INSERT INTO "saga_history" VALUES('017a8601492317d3094490b1f752fca0',2,'[{"e":"called","effect":"archive","args":{"values":{"numbers":[{"$":"int","v":"0x400000000000000000"},{"$":"float","v":"inf"},{"$":"decimal","v":"10.50"},0.1],"times":{"$":"tuple","v":[{"$":"datetime","v":["2020-02-29T12:00:00+00:00"]},{"$":"date","v":"2020-02-29"},{"$":"time","v":"12:30:00"},{"$":"timedelta","v":[1,2,0]}]},"others":{"$":"dict","v":[[1,{"$":"bytes","v":"AP8="}],["$",{"$":"uuid","v":"00000000-0000-0000-0000-000000000007"}],["sets",[{"$":"set","v":[1]},{"$":"frozenset","v":[2]}]],["text","it''s 5% \\ \u00e9 \ud83d\ude00"]]}}},"traits":"","after":[],"staged":true,"t":1625745869.099689}]');
INSERT INTO "saga_history" VALUES('017a8601492317d3094490b1f752fca0',3,'[{"e":"called","effect":"open_ticket","args":{"topic":"values"},"traits":"","after":[],"staged":true,"t":1625745869.1051497}]');
INSERT INTO "saga_history" VALUES('017a8601492317d3094490b1f752fca0',4,'[{"e":"called","effect":"annotate","args":{"topic":{"$":"ref","v":["017a8601492317d3094490b1f752fca0-1-1","topic"]}},"traits":"","after":[1],"uses":[1],"writes":["ticket:017a8601492317d3094490b1f752fca0-1-1.topic"],"commutes":"notes","gated":true,"staged":true,"t":1625745869.1097848},{"e":"queued","t":1625745869.1099339}]');
INSERT INTO "saga_history" VALUES('017a8601492317d3094490b1f752fca0',5,'[{"e":"admitted","op":2,"t":1625745869.127236}]');
INSERT INTO "saga_history" VALUES('017a8601492317d3094490b1f752fca0',6,'[{"e":"commit_requested","deadline":4779345869.129516,"t":1625745869.1295211},{"e":"released","t":1625745869.1295412},{"e":"moved","to":"committing","t":1625745869.1295993}]');
INSERT INTO "saga_history" VALUES('017a8601495b35be2d4c3a8cf995b8cc',1,'[{"e":"begun","resume_within":60.0,"t":1625745869.147307}]');
INSERT INTO "saga_history" VALUES('017a8601495b35be2d4c3a8cf995b8cc',2,'[{"e":"called","effect":"put","args":{"item":"chair","count":9},"traits":"u","after":[],"writes":["stock:chair"],"gated":true,"t":1625745869.1552415},{"e":"queued","t":1625745869.1554534}]');
INSERT INTO "saga_history" VALUES('017a8601495b35be2d4c3a8cf995b8cc',3,'[{"e":"admitted","op":0,"t":1625745869.169623},{"e":"sent","op":0,"before":10,"key_life":true,"t":1625745869.1700125}]');
INSERT INTO "saga_history" VALUES('017a8601495b35be2d4c3a8cf995b8cc',4,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"put-54","t":1625745869.1737487},{"e":"released","suspend":3153600000.0,"t":1625745869.1739004}]');
INSERT INTO "saga_history" VALUES('017a8601495b35be2d4c3a8cf995b8cc',5,'[{"e":"claimed","epoch":2,"t":1625745869.2307956},{"e":"moved","to":"aborting","reason":"it was aborted on request","t":1625745869.2308526},{"e":"sent","op":0,"leg":"undo","key_life":true,"t":1625745869.2311091}]');
INSERT INTO "saga_history" VALUES('017a8601495b35be2d4c3a8cf995b8cc',6,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":null,"leg":"undo","t":1625745869.2354193},{"e":"moved","to":"aborted","t":1625745869.2355657}]');
INSERT INTO "saga_history" VALUES('017a860149809bd5b7d0759a3187543b',1,'[{"e":"begun","resume_within":60.0,"t":1625745869.1846585}]');
INSERT INTO "saga_history" VALUES('017a860149809bd5b7d0759a3187543b',2,'[{"e":"called","effect":"get","args":{"item":"chair"},"traits":"r","after":[],"reads":["stock:chair"],"gated":true,"t":1625745869.1875205},{"e":"queued","t":1625745869.1876774}]');
INSERT INTO "saga_history" VALUES('017a860149809bd5b7d0759a3187543b',3,'[{"e":"admitted","op":0,"reading":{"stock:chair":["017a8601495b35be2d4c3a8cf995b8cc-1-0"]},"t":1625745869.1988409},{"e":"sent","op":0,"t":1625745869.1990244},{"e":"outcome","op":0,"attempt":1,"is":"done","value":9,"t":1625745869.1990879},{"e":"read","op":0,"seen":{"stock:chair":{"017a8601495b35be2d4c3a8cf995b8cc-1-0":"withdrawn-write"}},"t":1625745869.201924}]');
INSERT INTO "saga_history" VALUES('017a860149809bd5b7d0759a3187543b',4,'[{"e":"called","effect":"email","args":{"text":"9 left"},"traits":"o","after":[0],"staged":true,"t":1625745869.206452}]');
INSERT INTO "saga_history" VALUES('017a860149809bd5b7d0759a3187543b',5,'[{"e":"commit_requested","deadline":4779345869.2129,"t":1625745869.2129061},{"e":"released","t":1625745869.21293}]');
INSERT INTO "saga_history" VALUES('017a860149cdabaa92d7f23b3b46f0f6',1,'[{"e":"begun","resume_within":60.0,"enqueued":true,"t":1625745869.2617173},{"e":"called","effect":"email","args":{"text":"welcome"},"traits":"o","after":[],"staged":true,"t":1625745869.2618363},{"e":"commit_requested","deadline":1625832269.2618709,"t":1625745869.2618723}]');
INSERT INTO "saga_history" VALUES('017a860149e2719ebad0b90e00a75b40',1,'[{"e":"begun","resume_within":60.0,"scope":"tenant-1","actor":"billing-agent","t":1625745869.282484}]');
INSERT INTO "saga_history" VALUES('017a860149e2719ebad0b90e00a75b40',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745869.2944324},{"e":"sent","op":0,"key_life":true,"t":1625745869.2946277}]');
INSERT INTO "saga_history" VALUES('017a860149e2719ebad0b90e00a75b40',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-56","t":1625745869.298737},{"e":"called","effect":"payout","args":{"cents":700},"traits":"","after":[0],"staged":true,"approval":true,"gated":true,"t":1625745869.2989018},{"e":"queued","t":1625745869.298968}]');
INSERT INTO "saga_history" VALUES('017a860149e2719ebad0b90e00a75b40',4,'[{"e":"admitted","op":1,"preview":7,"t":1625745869.325921}]');
INSERT INTO "saga_history" VALUES('017a860149e2719ebad0b90e00a75b40',5,'[{"e":"commit_requested","deadline":1625749469.3296802,"t":1625745869.329688},{"e":"released","t":1625745869.3297188}]');
INSERT INTO "saga_history" VALUES('017a86014a2f5b7a6da17b5660bc6ed5',1,'[{"e":"begun","resume_within":60.0,"t":1625745869.3594036}]');
INSERT INTO "saga_history" VALUES('017a86014a2f5b7a6da17b5660bc6ed5',2,'[{"e":"called","effect":"hold","args":{"room":"101"},"traits":"uh","after":[],"t":1625745869.3658795},{"e":"sent","op":0,"key_life":true,"t":1625745869.3660533}]');
INSERT INTO "saga_history" VALUES('017a86014a2f5b7a6da17b5660bc6ed5',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"hold-57","t":1625745869.372107},{"e":"commit_requested","deadline":4779345869.372254,"t":1625745869.3722563},{"e":"released","t":1625745869.3722656},{"e":"moved","to":"committing","t":1625745869.372315}]');
INSERT INTO "saga_history" VALUES('017a86014a479f4b2d2f0413b5151e5c',1,'[{"e":"begun","resume_within":900.0,"t":1625745869.3836622}]');
INSERT INTO "saga_history" VALUES('017a86014a479f4b2d2f0413b5151e5c',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"call_id":"call_1","t":1625745869.3902068},{"e":"sent","op":0,"key_life":true,"t":1625745869.390443}]');
INSERT INTO "saga_history" VALUES('017a86014a479f4b2d2f0413b5151e5c',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-58","t":1625745869.3977447},{"e":"heard","ops":[[0,"confirmed"]],"t":1625745869.3978739},{"e":"released","suspend":900.0,"t":1625745869.3979008}]');
INSERT INTO "saga_history" VALUES('017a86014a618a754778f44734c3e1ab',1,'[{"e":"begun","resume_within":60.0,"scope":"tenant-1","actor":"billing-agent","t":1625745869.409579}]');
INSERT INTO "saga_history" VALUES('017a86014a618a754778f44734c3e1ab',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745869.4160604},{"e":"sent","op":0,"key_life":true,"t":1625745869.4163144}]');
INSERT INTO "saga_history" VALUES('017a86014a618a754778f44734c3e1ab',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-59","t":1625745869.4181366},{"e":"called","effect":"payout","args":{"cents":700},"traits":"","after":[0],"staged":true,"approval":true,"gated":true,"t":1625745869.4183009},{"e":"queued","t":1625745869.4183738}]');
INSERT INTO "saga_history" VALUES('017a86014a618a754778f44734c3e1ab',4,'[{"e":"admitted","op":1,"preview":7,"t":1625745869.4337115}]');
INSERT INTO "saga_history" VALUES('017a86014a618a754778f44734c3e1ab',5,'[{"e":"commit_requested","deadline":4779345869.435461,"t":1625745869.4354649},{"e":"released","t":1625745869.4354904}]');
INSERT INTO "saga_history" VALUES('017a86014a9d7687e9e7b07aa46f9d8c',1,'[{"e":"begun","resume_within":60.0,"t":1625745869.469522}]');
INSERT INTO "saga_history" VALUES('017a86014a9d7687e9e7b07aa46f9d8c',2,'[{"e":"called","effect":"render","args":{"pages":3},"traits":"","after":[],"t":1625745869.477408},{"e":"sent","op":0,"t":1625745869.477603}]');
INSERT INTO "saga_history" VALUES('017a86014a9d7687e9e7b07aa46f9d8c',3,'[{"e":"outcome","op":0,"attempt":1,"is":"pending","handle":"render-60","t":1625745869.4817958}]');
INSERT INTO "saga_history" VALUES('017a86014a9d7687e9e7b07aa46f9d8c',4,'[{"e":"called","effect":"email","args":{"text":{"$":"ref","v":["017a86014a9d7687e9e7b07aa46f9d8c-1-0"]}},"traits":"o","after":[0],"uses":[0],"staged":true,"t":1625745869.4845548}]');
INSERT INTO "saga_history" VALUES('017a86014a9d7687e9e7b07aa46f9d8c',5,'[{"e":"commit_requested","deadline":4779345869.488648,"t":1625745869.4886549},{"e":"released","t":1625745869.4886816}]');
INSERT INTO "saga_history" VALUES('017a86014ace1cfbc31f02bdf957c855',1,'[{"e":"begun","resume_within":60.0,"t":1625745869.5181544}]');
INSERT INTO "saga_history" VALUES('017a86014ace1cfbc31f02bdf957c855',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745869.5270672},{"e":"sent","op":0,"key_life":true,"t":1625745869.5272753}]');
INSERT INTO "saga_history" VALUES('017a86014ace1cfbc31f02bdf957c855',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-61","t":1625745869.5339177},{"e":"called","effect":"wire","args":{"cents":500},"traits":"u","after":[0],"t":1625745869.5341017},{"e":"sent","op":1,"t":1625745869.5341816}]');
INSERT INTO "saga_history" VALUES('017a86014ace1cfbc31f02bdf957c855',4,'[{"e":"outcome","op":1,"attempt":1,"is":"lost","reason":"TimeoutError: the bank did not answer","t":1625745869.5356302},{"e":"flagged","op":1,"why":"it has no probe, and cannot be safely sent again","t":1625745869.535708},{"e":"left","op":1,"t":1625745869.5359251}]');
INSERT INTO "saga_history" VALUES('017a86014ace1cfbc31f02bdf957c855',5,'[{"e":"called","effect":"email","args":{"text":"sent"},"traits":"o","after":[1],"staged":true,"t":1625745869.5463881}]');
INSERT INTO "saga_history" VALUES('017a86014ace1cfbc31f02bdf957c855',6,'[{"e":"commit_requested","deadline":4779345869.553629,"t":1625745869.5536356},{"e":"released","t":1625745869.5536587}]');
INSERT INTO "saga_history" VALUES('017a86014b0e744693b43f6a8c861eeb',1,'[{"e":"begun","resume_within":60.0,"scope":"tenant-1","actor":"billing-agent","t":1625745869.5824971}]');
INSERT INTO "saga_history" VALUES('017a86014b0e744693b43f6a8c861eeb',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745869.5936184},{"e":"sent","op":0,"key_life":true,"t":1625745869.5938056}]');
INSERT INTO "saga_history" VALUES('017a86014b0e744693b43f6a8c861eeb',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-63","t":1625745869.5965397},{"e":"called","effect":"payout","args":{"cents":700},"traits":"","after":[0],"staged":true,"approval":true,"gated":true,"t":1625745869.5967472},{"e":"queued","t":1625745869.5968213}]');
INSERT INTO "saga_history" VALUES('017a86014b0e744693b43f6a8c861eeb',4,'[{"e":"admitted","op":1,"preview":7,"t":1625745869.6176925}]');
INSERT INTO "saga_history" VALUES('017a86014b0e744693b43f6a8c861eeb',5,'[{"e":"commit_requested","deadline":4779345869.620701,"t":1625745869.6207066},{"e":"released","t":1625745869.620733}]');
INSERT INTO "saga_history" VALUES('017a860158b9baa827b9de2020cf71f7',1,'[{"e":"begun","resume_within":60.0,"t":1625745873.0817797}]');
INSERT INTO "saga_history" VALUES('017a860158b9baa827b9de2020cf71f7',2,'[{"e":"called","effect":"slow_wire","args":{"cents":500},"traits":"u","after":[],"t":1625745873.0898104},{"e":"sent","op":0,"t":1625745873.09005}]');
INSERT INTO "saga_history" VALUES('017a860158b9baa827b9de2020cf71f7',3,'[{"e":"outcome","op":0,"attempt":1,"is":"lost","reason":"TimeoutError: no reply within 0.3 s","still_running":true,"t":1625745873.394539},{"e":"flagged","op":0,"why":"it has no probe, and cannot be safely sent again","t":1625745873.394703},{"e":"left","op":0,"t":1625745873.3950045}]');
INSERT INTO "saga_history" VALUES('017a860158b9baa827b9de2020cf71f7',4,'[{"e":"moved","to":"aborting","reason":"its plan raised saga ''late-reply'': slow_wire (017a860158b9baa827b9de2020cf71f7-1-0) is unknown (TimeoutError: no reply within 0.3 s; it has no probe, and cannot be safely sent again). It may have happened, so do not do it another way; the same call joins it","t":1625745873.3965704},{"e":"released","t":1625745873.3967545}]');
INSERT INTO "saga_history" VALUES('017a8601697b6ada6cf36c71ca92221e',1,'[{"e":"begun","resume_within":60.0,"t":1625745877.3715115}]');
INSERT INTO "saga_history" VALUES('017a8601697b6ada6cf36c71ca92221e',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745877.3819034},{"e":"sent","op":0,"key_life":true,"t":1625745877.3822982}]');
INSERT INTO "saga_history" VALUES('017a860173a4e135397aa55589986068',1,'[{"e":"begun","resume_within":60.0,"t":1625745879.9729767}]');
INSERT INTO "saga_history" VALUES('017a860173a4e135397aa55589986068',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745879.9818935},{"e":"sent","op":0,"key_life":true,"t":1625745879.9822776}]');
INSERT INTO "saga_history" VALUES('017a86017df91e2d0744ae0ce545b55f',1,'[{"e":"begun","resume_within":3153600000.0,"t":1625745882.6175165}]');
INSERT INTO "saga_history" VALUES('017a86017df91e2d0744ae0ce545b55f',2,'[{"e":"called","effect":"enrol","args":{"card":"4111 1111 1111 1111"},"traits":"u","after":[],"labels":["personal"],"sensitive":{"args":["card"]},"t":1625745882.626744},{"e":"sent","op":0,"key_life":true,"t":1625745882.6274037}]');
INSERT INTO "saga_history" VALUES('017a86017df91e2d0744ae0ce545b55f',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"enrol-66","t":1625745882.6347222},{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[0],"t":1625745882.6351342},{"e":"sent","op":1,"key_life":true,"t":1625745882.6353297}]');
INSERT INTO "saga_history" VALUES('017a860187d6e2c9dcb6826eeb7fc66a',1,'[{"e":"begun","resume_within":60.0,"t":1625745885.14296}]');
INSERT INTO "saga_history" VALUES('017a860187d6e2c9dcb6826eeb7fc66a',2,'[{"e":"called","effect":"wire","args":{"cents":500},"traits":"u","after":[],"t":1625745885.15656},{"e":"sent","op":0,"t":1625745885.1569312}]');
INSERT INTO "saga_history" VALUES('017a86019136a5a163df63e918ffa32e',1,'[{"e":"begun","resume_within":60.0,"t":1625745887.5427215}]');
INSERT INTO "saga_history" VALUES('017a86019136a5a163df63e918ffa32e',2,'[{"e":"called","effect":"top_up","args":{"cents":500},"traits":"u","after":[],"t":1625745887.5500994},{"e":"sent","op":0,"key_life":3600.0,"t":1625745887.5503964}]');
INSERT INTO "saga_history" VALUES('017a8601988bd84818c562128990b00e',1,'[{"e":"begun","resume_within":60.0,"t":1625745889.4199452}]');
INSERT INTO "saga_history" VALUES('017a8601988bd84818c562128990b00e',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745889.4273355},{"e":"sent","op":0,"key_life":true,"t":1625745889.4276257}]');
INSERT INTO "saga_history" VALUES('017a8601988bd84818c562128990b00e',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-70","t":1625745889.431009},{"e":"called","effect":"ship","args":{"item":"lamp"},"traits":"","after":[0],"staged":true,"t":1625745889.4312437}]');
INSERT INTO "saga_history" VALUES('017a8601988bd84818c562128990b00e',4,'[{"e":"called","effect":"email","args":{"text":"shipped"},"traits":"o","after":[0],"staged":true,"t":1625745889.4331126}]');
INSERT INTO "saga_history" VALUES('017a8601988bd84818c562128990b00e',5,'[{"e":"commit_requested","deadline":4779345889.436081,"t":1625745889.4360855},{"e":"released","t":1625745889.4361205},{"e":"moved","to":"committing","t":1625745889.4361944}]');
INSERT INTO "saga_history" VALUES('017a8601988bd84818c562128990b00e',6,'[{"e":"claimed","epoch":2,"t":1625745889.4563196},{"e":"sent","op":1,"settles_within":60.0,"t":1625745889.456675}]');
INSERT INTO "saga_history" VALUES('017a8601a08638354bde604d04e8e1df',1,'[{"e":"begun","resume_within":60.0,"t":1625745891.462319}]');
INSERT INTO "saga_history" VALUES('017a8601a08638354bde604d04e8e1df',2,'[{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[],"t":1625745891.466428},{"e":"sent","op":0,"key_life":true,"t":1625745891.4669173}]');
INSERT INTO "saga_history" VALUES('017a8601a08638354bde604d04e8e1df',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"charge-71","t":1625745891.470757},{"e":"called","effect":"ship","args":{"item":"lamp"},"traits":"","after":[0],"staged":true,"t":1625745891.4738045}]');
INSERT INTO "saga_history" VALUES('017a8601a08638354bde604d04e8e1df',4,'[{"e":"called","effect":"email","args":{"text":"shipped"},"traits":"o","after":[0],"staged":true,"t":1625745891.4778798}]');
INSERT INTO "saga_history" VALUES('017a8601a08638354bde604d04e8e1df',5,'[{"e":"commit_requested","deadline":1625832291.4817407,"t":1625745891.4817526},{"e":"moved","to":"committing","t":1625745891.4818962},{"e":"sent","op":1,"settles_within":60.0,"t":1625745891.4822729}]');
INSERT INTO "saga_history" VALUES('017a8601a7dfe9d3fd499f4dde16cfc8',1,'[{"e":"begun","resume_within":60.0,"t":1625745893.3439875}]');
INSERT INTO "saga_history" VALUES('017a8601a7dfe9d3fd499f4dde16cfc8',2,'[{"e":"called","effect":"hold","args":{"room":"101"},"traits":"uh","after":[],"t":1625745893.353834},{"e":"sent","op":0,"key_life":true,"t":1625745893.3541355}]');
INSERT INTO "saga_history" VALUES('017a8601a7dfe9d3fd499f4dde16cfc8',3,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"hold-73","t":1625745893.3579648},{"e":"called","effect":"email","args":{"text":"booked"},"traits":"o","after":[0],"staged":true,"t":1625745893.3582504}]');
INSERT INTO "saga_history" VALUES('017a8601a7dfe9d3fd499f4dde16cfc8',4,'[{"e":"commit_requested","deadline":1625832293.3614924,"t":1625745893.361499},{"e":"moved","to":"committing","t":1625745893.3616228},{"e":"sent","op":0,"leg":"confirm","key_life":true,"t":1625745893.361987}]');
INSERT INTO "saga_history" VALUES('017a8601ad1c8abb0f28bd9125853b10',1,'[{"e":"begun","resume_within":60.0,"t":1625745894.6846137}]');
INSERT INTO "saga_history" VALUES('017a8601ad1c8abb0f28bd9125853b10',2,'[{"e":"called","effect":"put","args":{"item":"shelf","count":3},"traits":"u","after":[],"writes":["stock:shelf"],"gated":true,"t":1625745894.6934729},{"e":"queued","t":1625745894.6938584}]');
INSERT INTO "saga_history" VALUES('017a8601ad1c8abb0f28bd9125853b10',3,'[{"e":"admitted","op":0,"t":1625745894.713862},{"e":"sent","op":0,"before":10,"key_life":true,"t":1625745894.7143445}]');
INSERT INTO "saga_history" VALUES('017a8601ad1c8abb0f28bd9125853b10',4,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"put-75","t":1625745894.7178535},{"e":"called","effect":"charge","args":{"cents":900},"traits":"u","after":[0],"t":1625745894.7181196},{"e":"sent","op":1,"key_life":true,"t":1625745894.7182453}]');
INSERT INTO "saga_history" VALUES('017a8601ad1c8abb0f28bd9125853b10',5,'[{"e":"outcome","op":1,"attempt":1,"is":"done","value":"charge-76","t":1625745894.7217197},{"e":"moved","to":"aborting","reason":"its plan raised LookupError: out of stock","t":1625745894.7219422},{"e":"sent","op":1,"leg":"undo","key_life":true,"t":1625745894.7221904}]');
INSERT INTO "saga_history" VALUES('017a8601b2c1d418d2eea5537b6d8350',1,'[{"e":"begun","resume_within":60.0,"t":1625745896.129896}]');
INSERT INTO "saga_history" VALUES('017a8601b2c1d418d2eea5537b6d8350',2,'[{"e":"called","effect":"post","args":{"cents":900},"traits":"u","after":[],"t":1625745896.1364906},{"e":"sent","op":0,"atomic":true,"t":1625745896.1366594}]');
CREATE TABLE saga_inbox (
	uid TEXT NOT NULL, 
	seq INTEGER NOT NULL, 
	events TEXT NOT NULL, 
	PRIMARY KEY (uid, seq)
)
 WITHOUT ROWID

;
INSERT INTO "saga_inbox" VALUES('017a860119662fee1cda73bcca719d57',1,'[{"e":"outcome","op":1,"via":"verdict","is":"rejected","reason":"it is not on the statement","by":"on-call","why":"looked it up","t":1625745856.9017386,"seen":"unknown"}]');
INSERT INTO "saga_inbox" VALUES('017a860119662fee1cda73bcca719d57',2,'[{"e":"disputed","op":1,"via":"person","by":"support","why":"the payee has it","t":1625745856.9346192}]');
INSERT INTO "saga_inbox" VALUES('017a860119662fee1cda73bcca719d57',3,'[{"e":"waived","op":1,"by":"on-call","why":"it is written off","t":1625745856.9574943,"seen":"failed"}]');
INSERT INTO "saga_inbox" VALUES('017a860119ccc6374709e860e0c6cfc4',1,'[{"e":"retried","op":0,"by":"on-call","why":"the account is open again","t":1625745856.9894109,"seen":"failed","leg":"undo"}]');
INSERT INTO "saga_inbox" VALUES('017a86011a100c0b29f2e45f91c79449',1,'[{"e":"denied","op":1,"by":"finance","why":"too much","t":1625745857.103523}]');
INSERT INTO "saga_inbox" VALUES('017a86011a76bbfe6a9f59971d5e5c7d',1,'[{"e":"approved","op":1,"until":1625745857.1815789,"by":"finance","why":"","t":1625745857.171579}]');
INSERT INTO "saga_inbox" VALUES('017a86011b2e79d5666c934a2c0b1d14',1,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":900,"t":1625745857.35409}]');
INSERT INTO "saga_inbox" VALUES('017a860131ca0f938d4ae562bea640bc',1,'[{"e":"gated","why":"unseen","t":1625745863.2030144}]');
INSERT INTO "saga_inbox" VALUES('017a860131ca0f938d4ae562bea640bc',2,'[{"e":"heard","ops":[[0,"confirmed"]],"t":1625745863.2192237}]');
INSERT INTO "saga_inbox" VALUES('017a860149809bd5b7d0759a3187543b',1,'[{"e":"overwritten","resource":"stock:chair","by":"withdrawn-write","standing":[],"aborted":["017a8601495b35be2d4c3a8cf995b8cc-1-0"],"failed":[],"t":1625745869.2455728}]');
INSERT INTO "saga_inbox" VALUES('017a86014a618a754778f44734c3e1ab',1,'[{"e":"approved","op":1,"until":4779345869.448837,"by":"finance","why":"","t":1625745869.4488375}]');
INSERT INTO "saga_inbox" VALUES('017a86014a9d7687e9e7b07aa46f9d8c',1,'[{"e":"outcome","op":0,"via":"report","t":1625745869.4964736,"is":"done","value":"report.pdf"}]');
INSERT INTO "saga_inbox" VALUES('017a86014ace1cfbc31f02bdf957c855',1,'[{"e":"outcome","op":1,"via":"verdict","is":"done","value":"wire-62","by":"on-call","why":"it is on the statement","t":1625745869.5554698,"seen":"unknown"}]');
INSERT INTO "saga_inbox" VALUES('017a86014b0e744693b43f6a8c861eeb',1,'[{"e":"abort_requested","by":"on-call","why":"fraud","t":1625745872.5780456}]');
INSERT INTO "saga_inbox" VALUES('017a860158b9baa827b9de2020cf71f7',1,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":"slow_wire-64","t":1625745873.3997943,"epoch":1}]');
INSERT INTO "saga_inbox" VALUES('017a8601b2c1d418d2eea5537b6d8350',1,'[{"e":"outcome","op":0,"attempt":1,"is":"done","value":900,"t":1625745896.1459558}]');
CREATE TABLE saga_keys (
	digest TEXT NOT NULL, 
	uid TEXT NOT NULL, 
	operation TEXT NOT NULL, 
	PRIMARY KEY (digest)
)
 WITHOUT ROWID

;
INSERT INTO "saga_keys" VALUES('26d683b002e5968ea3689a8455cd74c295a9e595c46ae4f80fc94bc3651a54df','017a860118869613f8d7122e1257277b','017a860118869613f8d7122e1257277b-1-0');
INSERT INTO "saga_keys" VALUES('28c0d14189f071b35d29226af378d2c5fade1be71b791ffb8f4ecf0f6039c3e5','017a860148bd2eaa331729fcd625bb15','017a860148bd2eaa331729fcd625bb15-1-2');
INSERT INTO "saga_keys" VALUES('332e7b66aa09938e0ebc1295a53851acfbfe2d19c26c2c0b7979a6e9dc2a8ec4','017a8601329f1d03aac0c12cea6010cf','017a8601329f1d03aac0c12cea6010cf-1-1');
INSERT INTO "saga_keys" VALUES('63c42ef6d361306e8e187287e7335a95e6361c3478982a7ba336dee1be7111ae','017a860118d51b4acf681e2e4cdbc47b','017a860118d51b4acf681e2e4cdbc47b-1-1');
INSERT INTO "saga_keys" VALUES('a65efc51a532faa49a042392cb5d6052c8b8f873b72c00b9a8b28c76258811b2','017a860085adc8e044d225552ca0b745','017a860085adc8e044d225552ca0b745-1-0');
INSERT INTO "saga_keys" VALUES('bcc9ef7ab7558c9d9dd7143fd4a7fcf66690c353584a6935d703fe5eb0edb22a','017a8601171cc28058086df179ef1ef9','017a8601171cc28058086df179ef1ef9-1-2');
CREATE TABLE saga_places (
	queue TEXT NOT NULL, 
	uid TEXT NOT NULL, 
	mode TEXT NOT NULL, 
	ticket BIGINT NOT NULL, 
	waiting BOOLEAN NOT NULL, 
	PRIMARY KEY (queue, uid, mode)
)
 WITHOUT ROWID

;
INSERT INTO "saga_places" VALUES('017a8601329f1d03aac0c12cea6010cf','017a860132f9913860d41736be5a2edb','await',2,1);
INSERT INTO "saga_places" VALUES('017a8601329f1d03aac0c12cea6010cf','017a860133255d63fee5cb1cbc2db24a','await',1,1);
INSERT INTO "saga_places" VALUES('6424a4657c27a56ee09a13b4a73a6ce80348bf5f','017a8601ad1c8abb0f28bd9125853b10','write',1,1);
INSERT INTO "saga_places" VALUES('65686ce81fc08d63fbe856ae450aa0ecaf411090','017a8601329f1d03aac0c12cea6010cf','write',1,0);
INSERT INTO "saga_places" VALUES('65686ce81fc08d63fbe856ae450aa0ecaf411090','017a860132e9f863e913d6f9bf225ba8','write',3,1);
INSERT INTO "saga_places" VALUES('65686ce81fc08d63fbe856ae450aa0ecaf411090','017a860132f9913860d41736be5a2edb','read',2,0);
INSERT INTO "saga_places" VALUES('approval:017a86011a76bbfe6a9f59971d5e5c7d','017a86011a76bbfe6a9f59971d5e5c7d','wanted',1,0);
INSERT INTO "saga_places" VALUES('approval:017a8601381293415704ba431148ca0f','017a8601381293415704ba431148ca0f','wanted',1,0);
INSERT INTO "saga_places" VALUES('approval:017a860149e2719ebad0b90e00a75b40','017a860149e2719ebad0b90e00a75b40','wanted',1,0);
INSERT INTO "saga_places" VALUES('approval:017a86014a618a754778f44734c3e1ab','017a86014a618a754778f44734c3e1ab','wanted',1,0);
INSERT INTO "saga_places" VALUES('approval:017a86014b0e744693b43f6a8c861eeb','017a86014b0e744693b43f6a8c861eeb','wanted',1,0);
INSERT INTO "saga_places" VALUES('ee669be978c1e580e1a22301e78d2103d996b1b4','017a8601492317d3094490b1f752fca0','=notes',1,1);
INSERT INTO "saga_places" VALUES('f5441384f3397321b72d8aa54775c66999a9d0b2','017a860149809bd5b7d0759a3187543b','read',2,0);
CREATE TABLE saga_sagas (
	id TEXT NOT NULL, 
	uid TEXT NOT NULL, 
	state TEXT NOT NULL, 
	attention BOOLEAN NOT NULL, 
	epoch INTEGER NOT NULL, 
	turn INTEGER NOT NULL, 
	held BOOLEAN NOT NULL, 
	due DOUBLE, 
	lapsed DOUBLE, 
	needs TEXT, 
	mail INTEGER NOT NULL, 
	updated DOUBLE NOT NULL, 
	pruned BOOLEAN DEFAULT 0 NOT NULL, 
	PRIMARY KEY (id)
)
 WITHOUT ROWID

;
INSERT INTO "saga_sagas" VALUES('abort-requested','017a86014b0e744693b43f6a8c861eeb','open',0,1,6,0,1.62574587258034467703e+09,NULL,NULL,1,1.62574586963119840617e+09,0);
INSERT INTO "saga_sagas" VALUES('aborted','017a860118869613f8d7122e1257277b','aborted',0,1,13,0,NULL,NULL,NULL,0,1.62574585670798230172e+09,0);
INSERT INTO "saga_sagas" VALUES('approval-expired','017a86011a76bbfe6a9f59971d5e5c7d','open',0,2,2,0,4.77934585716801452626e+09,NULL,NULL,1,1.62574586380226755147e+09,0);
INSERT INTO "saga_sagas" VALUES('approved','017a86014a618a754778f44734c3e1ab','open',0,1,6,0,1.62574586945301651948e+09,NULL,NULL,1,1.62574586944369173053e+09,0);
INSERT INTO "saga_sagas" VALUES('awaiting-approval','017a8601381293415704ba431148ca0f','open',0,1,6,0,4.77934586477046298999e+09,NULL,NULL,0,1.62574586477934622768e+09,0);
INSERT INTO "saga_sagas" VALUES('awaiting-webhook','017a8601386c6f688560531cdbf05f63','open',0,1,5,0,4.77934586484942150116e+09,NULL,NULL,0,1.62574586484957194325e+09,0);
INSERT INTO "saga_sagas" VALUES('branches','017a860148bd2eaa331729fcd625bb15','committing',0,1,13,0,1.62574586906214261054e+09,NULL,NULL,0,1.62574586906215643889e+09,0);
INSERT INTO "saga_sagas" VALUES('commit-reply-lost','017a86011b2e79d5666c934a2c0b1d14','committed',0,1,4,0,NULL,NULL,NULL,1,1.62574585738578248021e+09,0);
INSERT INTO "saga_sagas" VALUES('committed','017a8601171cc28058086df179ef1ef9','committed',0,1,22,0,NULL,NULL,NULL,0,1.62574585662166523928e+09,0);
INSERT INTO "saga_sagas" VALUES('denied','017a86011a100c0b29f2e45f91c79449','aborted',0,2,3,0,NULL,NULL,NULL,1,1.62574586375496673586e+09,0);
INSERT INTO "saga_sagas" VALUES('enqueued','017a860149cdabaa92d7f23b3b46f0f6','open',0,1,1,0,1.62574586926168942451e+09,NULL,NULL,0,1.62574586926168942451e+09,0);
INSERT INTO "saga_sagas" VALUES('erased','017a860118d51b4acf681e2e4cdbc47b','committed',0,2,6,0,NULL,NULL,NULL,0,1.62574585675593399998e+09,0);
INSERT INTO "saga_sagas" VALUES('hold-expired','017a86014a2f5b7a6da17b5660bc6ed5','committing',0,1,3,0,1.62574586937242245672e+09,NULL,NULL,0,1.62574586937243723873e+09,0);
INSERT INTO "saga_sagas" VALUES('holder','017a8601329f1d03aac0c12cea6010cf','open',0,1,7,0,4.77934586338940238948e+09,NULL,NULL,0,1.62574586339524126054e+09,0);
INSERT INTO "saga_sagas" VALUES('joiner','017a860133255d63fee5cb1cbc2db24a','open',0,5,3,0,1.62574586859645795824e+09,NULL,NULL,0,1.62574586853122758861e+09,0);
INSERT INTO "saga_sagas" VALUES('killed-after-release','017a8601a08638354bde604d04e8e1df','committing',0,1,5,1,1.62574592146353745459e+09,NULL,NULL,0,1.62574589148236012454e+09,0);
INSERT INTO "saga_sagas" VALUES('killed-after-send','017a860173a4e135397aa55589986068','open',0,1,2,1,1.62574590997439146042e+09,NULL,NULL,0,1.62574587998236346243e+09,0);
INSERT INTO "saga_sagas" VALUES('killed-after-sql-commit','017a8601b2c1d418d2eea5537b6d8350','open',0,1,2,1,1.6257459261303033828e+09,NULL,NULL,1,1.62574589613675570486e+09,0);
INSERT INTO "saga_sagas" VALUES('killed-and-awaited','017a86017df91e2d0744ae0ce545b55f','open',0,1,3,1,1.62574591261820077889e+09,NULL,NULL,0,1.6257458826353974342e+09,0);
INSERT INTO "saga_sagas" VALUES('killed-before-release','017a8601988bd84818c562128990b00e','committing',0,2,1,1,1.62574591945130801197e+09,NULL,NULL,0,1.62574588945672631259e+09,0);
INSERT INTO "saga_sagas" VALUES('killed-before-send','017a8601697b6ada6cf36c71ca92221e','open',0,1,2,1,1.62574590737210083004e+09,NULL,NULL,0,1.62574587738237953185e+09,0);
INSERT INTO "saga_sagas" VALUES('killed-in-confirm','017a8601a7dfe9d3fd499f4dde16cfc8','committing',0,1,4,1,1.62574592334443473809e+09,NULL,NULL,0,1.62574589336206197735e+09,0);
INSERT INTO "saga_sagas" VALUES('killed-in-undo','017a8601ad1c8abb0f28bd9125853b10','aborting',0,1,5,1,1.6257459246850667e+09,NULL,NULL,0,1.62574589472223687176e+09,0);
INSERT INTO "saga_sagas" VALUES('killed-past-key-life','017a86019136a5a163df63e918ffa32e','open',0,1,2,1,1625745917.54319,NULL,NULL,0,1.62574588755044531821e+09,0);
INSERT INTO "saga_sagas" VALUES('killed-without-key','017a860187d6e2c9dcb6826eeb7fc66a','open',0,1,2,1,1.62574591514535951621e+09,NULL,NULL,0,1.62574588515701341632e+09,0);
INSERT INTO "saga_sagas" VALUES('late-reply','017a860158b9baa827b9de2020cf71f7','aborting',1,1,4,0,1.62574587340642809875e+09,NULL,NULL,1,1.62574587339685058592e+09,0);
INSERT INTO "saga_sagas" VALUES('parked','017a8601485a3f9b0c572b8daab796cf','aborting',1,2,1,0,1.62574586894298744204e+09,NULL,'retired',0,1.6257458689430091381e+09,0);
INSERT INTO "saga_sagas" VALUES('past-deadline','017a860149e2719ebad0b90e00a75b40','open',0,1,6,0,1.62574946932968020436e+09,NULL,NULL,0,1.62574586934751200671e+09,0);
INSERT INTO "saga_sagas" VALUES('pending','017a8601489ad085b79433b4726abfbb','open',0,1,5,0,1.6257458691723644733e+09,NULL,NULL,0,1.62574586897956967351e+09,0);
INSERT INTO "saga_sagas" VALUES('pruned','017a860085adc8e044d225552ca0b745','committed',0,2,5,0,NULL,NULL,NULL,0,1.6257458191258091927e+09,1);
INSERT INTO "saga_sagas" VALUES('queued','017a860132e9f863e913d6f9bf225ba8','open',0,5,3,0,1.62574586858345484737e+09,NULL,NULL,0,1.6257458683547520638e+09,0);
INSERT INTO "saga_sagas" VALUES('reader','017a860132f9913860d41736be5a2edb','open',0,5,3,0,1.62574586865203237536e+09,NULL,NULL,0,1.62574586857519125943e+09,0);
INSERT INTO "saga_sagas" VALUES('reported','017a86014a9d7687e9e7b07aa46f9d8c','open',0,1,5,0,1.6257458695016422271e+09,NULL,NULL,1,1.62574586948882722848e+09,0);
INSERT INTO "saga_sagas" VALUES('resolved','017a86014ace1cfbc31f02bdf957c855','open',1,1,6,0,1.62574586956260585786e+09,NULL,NULL,1,1.62574586955380368229e+09,0);
INSERT INTO "saga_sagas" VALUES('retried','017a860119ccc6374709e860e0c6cfc4','aborted',0,2,2,0,NULL,NULL,NULL,1,1.62574586373015165328e+09,0);
INSERT INTO "saga_sagas" VALUES('settled-by-people','017a860119662fee1cda73bcca719d57','aborted',0,4,1,0,NULL,NULL,NULL,3,1.62574586372506594655e+09,0);
INSERT INTO "saga_sagas" VALUES('settled-on-temporal','017a86010120c4b22f09b0ec565154b5','aborted',0,2,1,0,NULL,NULL,NULL,0,1.62574585411765909197e+09,0);
INSERT INTO "saga_sagas" VALUES('staged-values','017a8601492317d3094490b1f752fca0','committing',0,1,7,0,1.62574586912970852855e+09,NULL,NULL,0,1.62574586913530111311e+09,0);
INSERT INTO "saga_sagas" VALUES('stale-reader','017a860149809bd5b7d0759a3187543b','open',0,1,6,0,1.62574586925017023093e+09,NULL,NULL,1,1.62574586921850323681e+09,0);
INSERT INTO "saga_sagas" VALUES('stuck-release','017a860133d632c7b5e5cd09c7c9a2b1','committing',1,2,4,0,NULL,NULL,NULL,0,1.62574586380226755147e+09,0);
INSERT INTO "saga_sagas" VALUES('stuck-undo','017a860133a48b3581cefa5cc179c15c','aborting',1,1,4,0,NULL,NULL,NULL,0,1.62574586361517333982e+09,0);
INSERT INTO "saga_sagas" VALUES('turn:abandoned/1/0','017a86014a479f4b2d2f0413b5151e5c','open',0,1,3,0,1.62574676939790081983e+09,NULL,NULL,0,1.62574586939795637133e+09,0);
INSERT INTO "saga_sagas" VALUES('turn:chat/1/0','017a860131ca0f938d4ae562bea640bc','committed',0,3,1,0,NULL,NULL,NULL,2,1.62574586373015165328e+09,0);
INSERT INTO "saga_sagas" VALUES('turn:chat/2/0','017a8601324308d67de08f62c6b20659','open',0,3,1,0,4.77934586329056549074e+09,NULL,NULL,0,1.62574586329059934614e+09,0);
INSERT INTO "saga_sagas" VALUES('turn:interrupted/1/0','017a86013113ed56bdbddae851639cb5','committed',0,4,1,0,NULL,NULL,NULL,0,1.62574586305531263354e+09,0);
INSERT INTO "saga_sagas" VALUES('unknown','017a86013366f8aa4f106d3427d5201b','open',1,1,6,0,4.77934586356138801574e+09,NULL,NULL,0,1.62574586356154441833e+09,0);
INSERT INTO "saga_sagas" VALUES('went-on','017a8601191a8541135473a11cd83a84','committed',0,1,15,0,NULL,NULL,NULL,0,1.62574585685246801375e+09,0);
INSERT INTO "saga_sagas" VALUES('withdrawn-write','017a8601495b35be2d4c3a8cf995b8cc','aborted',0,2,3,0,NULL,NULL,NULL,0,1.62574586925342845912e+09,0);
INSERT INTO "saga_sagas" VALUES('workflow-abort','017a8600e129fea3f1344ed54bbe73cd','aborted',0,4,3,0,NULL,NULL,NULL,0,1.62574584450410366057e+09,0);
INSERT INTO "saga_sagas" VALUES('workflow-commit','017a8600ca4fce3e50ab2ff382d76b36','committed',0,5,3,0,NULL,NULL,NULL,0,1.62574584036560869219e+09,0);
INSERT INTO "saga_sagas" VALUES('workflow-hang','017a8600f3bdcdac1132b3f47a273294','aborted',0,5,3,0,NULL,NULL,NULL,0,1.62574585054755115509e+09,0);
CREATE TABLE saga_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT saga_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "saga_version" VALUES('0001');
CREATE INDEX ix_once_tokens_changed_at ON once_tokens (changed_at);
CREATE UNIQUE INDEX saga_sagas_uid ON saga_sagas (uid);
CREATE INDEX saga_sagas_due ON saga_sagas (due) WHERE due IS NOT NULL;
CREATE INDEX saga_sagas_attention ON saga_sagas (uid) WHERE attention = 1;
CREATE INDEX saga_keys_uid ON saga_keys (uid);
CREATE INDEX saga_places_uid ON saga_places (uid);
COMMIT;
